#include "base/api_key_source.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr size_t kMaxKeyBytes = 1024;
constexpr size_t kMaxFileBytes = size_t{1} << 20;

// Those of a bearer token in RFC 6750, so that a comment is no key.
constexpr char kPunctuation[] = "-._~+/=";

bool IsKeyCharacter(char c) {
  return absl::ascii_isalnum(c) || absl::StrContains(kPunctuation, c);
}

absl::StatusOr<std::vector<std::string>> SplitKeys(absl::string_view text,
                                                   const std::string& source) {
  std::vector<std::string> keys;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const absl::string_view key = absl::StripAsciiWhitespace(line);
    if (key.size() > kMaxKeyBytes ||
        !std::ranges::all_of(key, IsKeyCharacter)) {
      return absl::InvalidArgumentError(absl::StrCat(
          source, ": line ", number, " is not an API key, which has up to ",
          kMaxKeyBytes, " letters, digits and ", kPunctuation,
          " in ASCII or UTF-8"));
    }
    if (!key.empty()) keys.emplace_back(key);
  }
  if (!keys.empty()) return keys;
  return absl::InvalidArgumentError(
      source + ": holds no API key; `openssl rand -hex 32` makes one");
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ReadApiKeys(
    const std::optional<std::string>& file) {
  if (!file) {
    const char* text = std::getenv(kApiKeyVariable);
    if (text == nullptr) return std::vector<std::string>();
    return SplitKeys(text, kApiKeyVariable);
  }
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(*file, kMaxFileBytes));
  return SplitKeys(text, *file);
}

}  // namespace kdtree
