// Byte-pair encoding with special tokens: Kimi's, or DeepSeek's.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace kdtree {

// What becomes of a special token's spelling, such as "<|im_end|>", in text.
enum class Markers {
  kParse,   // The special token.
  kAsText,  // Ordinary tokens, so that a caller's text cannot forge a turn.
};

// Immutable and safe to share between threads. Copies share their tables.
class Tokenizer {
 public:
  // Reads tokenizer_config.json, and tiktoken.model or else tokenizer.json.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& dir);

  // Adds no token at either end. Fails if `text` is not UTF-8.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text,
                                              Markers markers) const;

  // The tokens' bytes, joined, with U+FFFD for what is not UTF-8.
  std::string Decode(std::span<const int32_t> tokens) const;

  // A token's bytes, which may start or end inside a character, or a special
  // token's spelling. Empty outside [0, size()): a model may pad its
  // vocabulary.
  std::string_view Bytes(int32_t token) const;

  // The number of tokens, special ones included.
  int size() const;

  // What starts a prompt that is given as text, if `add_bos_token` is set.
  std::optional<int32_t> begin_token() const;

  // The tokens that end a text or a turn: `eos_token` and "<|im_end|>".
  std::vector<int32_t> end_tokens() const;

  bool IsSpecial(int32_t token) const;
  std::optional<int32_t> FindSpecial(std::string_view spelling) const;

 private:
  struct Tables;

  explicit Tokenizer(std::shared_ptr<const Tables> tables);

  std::shared_ptr<const Tables> tables_;
};

}  // namespace kdtree
