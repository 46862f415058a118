#include "engine/text/special_tokens.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/settings.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr size_t kMaxSpellingSize = 256;
constexpr int kReservedTokens = 256;

}  // namespace

std::string ReadSpelling(const Settings& token) {
  std::string spelling = token.String("content");
  if (spelling.empty() || spelling.size() > kMaxSpellingSize) {
    token.Refuse("content",
                 absl::StrCat("must have 1 to ", kMaxSpellingSize, " bytes"));
  }
  return spelling;
}

SpecialTokens::Spellings SpecialTokens::ReadReserved(const Settings& config,
                                                     int32_t first_token) {
  const int32_t last_token = first_token + kReservedTokens - 1;
  Spellings spellings;
  for (int32_t token = first_token; token <= last_token; ++token) {
    spellings[token] = absl::StrCat("<|reserved_token_", token, "|>");
  }
  const Settings named = config.Object("added_tokens_decoder");
  for (const std::string& key : named.Keys()) {
    int32_t token = 0;
    if (!absl::SimpleAtoi(key, &token) || token < first_token ||
        token > last_token) {
      named.Refuse(key,
                   absl::StrCat("tiktoken.model leaves the ids ", first_token,
                                " to ", last_token, " for special tokens"));
      break;
    }
    spellings[token] = ReadSpelling(named.Object(key));
  }
  return spellings;
}

// Transformers writes either the spelling or an object that holds it.
int32_t SpecialTokens::FindNamed(const Settings& config,
                                 const char* key) const {
  const std::optional<int32_t> token =
      Find(config.IsObject(key) ? config.Object(key).String("content")
                                : config.String(key));
  if (!token) config.Refuse(key, "the added tokens have no such token");
  return token.value_or(0);
}

absl::StatusOr<SpecialTokens> SpecialTokens::Make(Spellings spellings,
                                                  const Settings& config) {
  SpecialTokens special;
  special.spellings_ = std::move(spellings);
  for (const auto& [token, spelling] : special.spellings_) {
    if (!special.tokens_.emplace(spelling, token).second) {
      config.Refuse("added_tokens_decoder",
                    "two tokens are spelled " + spelling);
    }
    special.first_bytes_.set(static_cast<uint8_t>(spelling[0]));
    special.sizes_.insert(spelling.size());
  }

  std::set<int32_t> end_tokens;
  if (const auto token = special.Find("<|im_end|>")) end_tokens.insert(*token);
  if (config.Has("eos_token")) {
    end_tokens.insert(special.FindNamed(config, "eos_token"));
  }
  if (config.Has("add_bos_token") && config.Bool("add_bos_token")) {
    special.begin_token_ = special.FindNamed(config, "bos_token");
  }
  config.RequireIfSet("add_eos_token", {false});
  special.end_tokens_.assign(end_tokens.begin(), end_tokens.end());
  RETURN_IF_ERROR(config.status());
  return special;
}

std::optional<int32_t> SpecialTokens::Find(std::string_view spelling) const {
  const auto found =
      tokens_.find(absl::string_view(spelling.data(), spelling.size()));
  if (found == tokens_.end()) return std::nullopt;
  return found->second;
}

std::optional<SpecialTokens::Occurrence> SpecialTokens::FindFirstIn(
    std::string_view text) const {
  for (size_t offset = 0; offset < text.size(); ++offset) {
    if (!first_bytes_[static_cast<uint8_t>(text[offset])]) continue;
    for (size_t size : sizes_) {
      if (const auto token = Find(text.substr(offset, size))) {
        return Occurrence{offset, *token};
      }
    }
  }
  return std::nullopt;
}

}  // namespace kdtree
