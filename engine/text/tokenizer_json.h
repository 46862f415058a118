// Reads the tokenizer.json of Hugging Face's tokenizers library.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "engine/text/byte_pair_encoder.h"
#include "engine/text/splitter.h"

namespace kdtree {

struct TokenizerJson {
  BytePairEncoder encoder;
  std::map<int32_t, std::string> added_tokens;
  PatternSplitter splitter;
};

// Takes byte-level BPE over text that regular expressions have split, which is
// DeepSeek's kind. Any other step or setting is refused by name.
absl::StatusOr<TokenizerJson> ReadTokenizerJson(
    const std::filesystem::path& path);

}  // namespace kdtree
