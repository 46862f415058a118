#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/text/tokenizer.h"

namespace kdtree {

// What a guide needs to know of a vocabulary.
struct TokenClasses {
  TokenClasses(const Tokenizer& tokenizer, int vocab_size);

  Tokenizer tokenizer;
  // Masks, in which bit t % 32 of word t / 32 stands for token t.
  std::vector<uint32_t> ordinary;
  std::vector<uint32_t> blank;  // Nothing but JSON's white space.

  std::vector<int32_t> end_tokens;
  // A tokenizer that serves no chats may lack these.
  std::optional<int32_t> think, think_end, section, section_end;
  std::optional<int32_t> call, arguments, call_end;
};

inline bool HasToken(const std::vector<uint32_t>& mask, int32_t token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

inline void AddToken(std::vector<uint32_t>& mask, int32_t token) {
  mask[token / 32] |= 1U << token % 32;
}

}  // namespace kdtree
