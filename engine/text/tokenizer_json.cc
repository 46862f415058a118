#include "engine/text/tokenizer_json.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/settings.h"
#include "base/status.h"
#include "engine/text/special_tokens.h"
#include "engine/text/utf8.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

constexpr int kMaxTokens = 1 << 24;

// The file spells a printable byte as its own code point, and the others, in
// order, as those from 256 on.
std::vector<int> BytesByCodePoint() {
  std::vector<int> bytes(256, -1);
  for (int byte = 0; byte < 256; ++byte) {
    if ((byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD)) {
      bytes[byte] = byte;
    } else {
      bytes.push_back(byte);
    }
  }
  return bytes;
}

std::optional<std::string> Unspell(std::string_view spelling) {
  static const std::vector<int> kBytes = BytesByCodePoint();
  std::string bytes;
  while (!spelling.empty()) {
    const Utf8Sequence next = FirstSequence(spelling);
    if (next.code_point >= kBytes.size() || kBytes[next.code_point] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(kBytes[next.code_point]);
    spelling.remove_prefix(next.size);
  }
  return bytes;
}

void RequireNoOtherSteps(const Settings& file) {
  if (file.Has("normalizer")) {
    const Settings normalizer = file.Object("normalizer");
    normalizer.Require("type", {"Sequence"});
    if (!normalizer.At("normalizers").empty()) {
      normalizer.Refuse("normalizers", "must be empty");
    }
  }
  if (file.Has("post_processor")) {
    file.Object("post_processor").Require("type", {"ByteLevel"});
  }
  file.Object("decoder").Require("type", {"ByteLevel"});
}

std::vector<std::string> ReadPatterns(const Settings& file) {
  const Settings sequence = file.Object("pre_tokenizer");
  sequence.Require("type", {"Sequence"});
  std::vector<Settings> steps = sequence.Objects("pretokenizers");
  if (steps.size() < 2 || steps.size() > 16) {
    sequence.Refuse("pretokenizers", "must have 2 to 16 steps");
    return {};
  }
  steps.back().Require("type", {"ByteLevel"});
  steps.back().Require("add_prefix_space", {false});
  steps.back().Require("use_regex", {false});
  steps.pop_back();
  std::vector<std::string> patterns;
  for (const Settings& step : steps) {
    step.Require("type", {"Split"});
    step.Require("behavior", {"Isolated"});
    step.Require("invert", {false});
    patterns.push_back(step.Object("pattern").String("Regex"));
  }
  return patterns;
}

std::map<int32_t, std::string> ReadAddedTokens(const Settings& file) {
  std::map<int32_t, std::string> tokens;
  for (const Settings& token : file.Objects("added_tokens")) {
    for (const char* key : {"single_word", "lstrip", "rstrip"}) {
      token.RequireIfSet(key, {false});
    }
    tokens[token.Integer("id", {0, kMaxTokens})] = ReadSpelling(token);
  }
  return tokens;
}

// An added token may be listed too. Its place is left empty.
std::vector<std::string> ReadVocabulary(
    const Settings& model, const std::map<int32_t, std::string>& added) {
  const Settings vocabulary = model.Object("vocab");
  const std::vector<std::string> spellings = vocabulary.Keys();
  std::vector<std::string> tokens(spellings.size());
  const int last = static_cast<int>(tokens.size()) - 1;
  for (const std::string& spelling : spellings) {
    const int id = vocabulary.Integer(spelling, {0, last});
    if (added.contains(id)) continue;
    const std::optional<std::string> bytes = Unspell(spelling);
    if (!bytes || !tokens[id].empty()) {
      vocabulary.Refuse(spelling, "each id must spell bytes, once");
      break;
    }
    tokens[id] = *bytes;
  }
  return tokens;
}

// A merge is written "a b", or by newer versions ["a", "b"].
std::optional<BytePairEncoder::Pair> ReadMerge(const Json& merge) {
  std::optional<std::string> left;
  std::optional<std::string> right;
  if (merge.is_string()) {
    const std::string_view text = merge.get_ref<const std::string&>();
    const size_t space = text.find(' ');
    if (space == text.npos) return std::nullopt;
    left = Unspell(text.substr(0, space));
    right = Unspell(text.substr(space + 1));
  } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() &&
             merge[1].is_string()) {
    left = Unspell(merge[0].get_ref<const std::string&>());
    right = Unspell(merge[1].get_ref<const std::string&>());
  }
  if (!left || !right) return std::nullopt;
  return BytePairEncoder::Pair{*left, *right};
}

std::vector<BytePairEncoder::Pair> ReadMerges(const Settings& model) {
  std::vector<BytePairEncoder::Pair> pairs;
  if (!model.At("merges").is_array()) model.Refuse("merges", "must be a list");
  for (const Json& merge : model.At("merges")) {
    std::optional<BytePairEncoder::Pair> pair = ReadMerge(merge);
    if (!pair) {
      model.Refuse("merges", Excerpt(merge) + " is not two tokens");
      break;
    }
    pairs.push_back(*std::move(pair));
  }
  return pairs;
}

}  // namespace

absl::StatusOr<TokenizerJson> ReadTokenizerJson(
    const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Settings file, Settings::Read(path));
  const Settings model = file.Object("model");
  model.Require("type", {"BPE"});
  model.RequireIfSet("ignore_merges", {false});
  model.RequireIfSet("continuing_subword_prefix", {""});
  model.RequireIfSet("end_of_word_suffix", {""});
  model.RequireIfSet("dropout", {0});
  RequireNoOtherSteps(file);
  const std::vector<std::string> patterns = ReadPatterns(file);
  std::map<int32_t, std::string> added = ReadAddedTokens(file);
  std::vector<std::string> tokens = ReadVocabulary(model, added);
  const std::vector<BytePairEncoder::Pair> merges = ReadMerges(model);
  RETURN_IF_ERROR(file.status());

  auto encoder = BytePairEncoder::FromMerges(std::move(tokens), merges);
  auto splitter = PatternSplitter::Compile(patterns);
  for (const absl::Status& status : {encoder.status(), splitter.status()}) {
    if (status.ok()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), ": ", status.message()));
  }
  return TokenizerJson{*std::move(encoder), std::move(added),
                       *std::move(splitter)};
}

}  // namespace kdtree
