// The input is a text, a tokenizer_config.json and a vocabulary, with zero
// bytes between them. The vocabulary is a tokenizer.json if it starts with "{",
// and else a tiktoken.model. A tokenizer that loads gives back what it encodes.
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "base/check.h"
#include "engine/text/tokenizer.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/fuzz/fuzzer.h"

namespace kdtree {

void Fuzz(std::string_view input) {
  const std::vector<std::string> parts =
      absl::StrSplit(std::string(input), absl::MaxSplits('\0', 2));
  if (parts.size() != 3) return;
  const std::string& text = parts[0];
  const bool is_json = parts[2].starts_with('{');
  static const ScratchDir json_dir;
  static const ScratchDir ranks_dir;
  const ScratchDir& dir = is_json ? json_dir : ranks_dir;
  dir.Write("tokenizer_config.json", parts[1]);
  dir.Write(is_json ? "tokenizer.json" : "tiktoken.model", parts[2]);

  const absl::StatusOr<Tokenizer> tokenizer = Tokenizer::Load(dir.path());
  if (!tokenizer.ok()) return;
  for (const int32_t token : tokenizer->end_tokens()) {
    CHECK(token >= 0 && token < tokenizer->size());
  }
  for (const Markers markers : {Markers::kParse, Markers::kAsText}) {
    const auto tokens = tokenizer->Encode(text, markers);
    if (tokens.ok()) CHECK(tokenizer->Decode(*tokens) == text);
    // Only a file's own pattern may give up on a valid text.
    if (!is_json) CHECK(tokens.ok() == IsUtf8(text));
  }
}

}  // namespace kdtree
