#include "engine/grammar/strings.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "engine/grammar/library.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

constexpr int64_t kMostCounted = 1'000'000;

// The library recurses on each group that a pattern nests.
constexpr size_t kMaxPatternBytes = 4096;

constexpr std::string_view kLibraryFormats[] = {"duration", "email", "hostname",
                                                "uri", "uuid"};

// Characters, escapes, classes such as "[a-z]" and repeats such as "{2,5}".
std::vector<std::string_view> Pieces(std::string_view pattern) {
  std::vector<std::string_view> pieces;
  while (!pattern.empty()) {
    size_t last = pattern[0] == '\\' ? 1 : 0;
    if (pattern[0] == '{') last = std::min(pattern.find('}'), pattern.size());
    while (pattern[0] == '[' && last < pattern.size() && pattern[last] != ']') {
      last += pattern[last] == '\\' ? 2 : 1;
    }
    pieces.push_back(pattern.substr(0, last + 1));
    pattern.remove_prefix(pieces.back().size());
  }
  return pieces;
}

// The largest number in a repeat.
int64_t Copies(std::string_view repeat) {
  int64_t most = 1;
  int64_t number = 0;
  for (const char c : repeat) {
    number = absl::ascii_isdigit(c)
                 ? std::min(10 * number + c - '0', kMostCounted)
                 : 0;
    most = std::max(most, number);
  }
  return most;
}

}  // namespace

// An anchor on only one alternative counts for all, which can only narrow it.
std::string WholePattern(const std::string& pattern) {
  const bool starts = pattern.starts_with('^');
  const bool ends = pattern.ends_with('$') && !pattern.ends_with("\\$");
  if (starts && ends) return pattern;
  std::string inside = pattern.substr(starts ? 1 : 0);
  if (ends) inside.pop_back();
  return absl::StrCat(starts ? "(" : ".*(", inside, ends ? ")" : ").*");
}

int CountPatternCharacters(std::string_view pattern) {
  std::vector<int64_t> groups = {0};  // That are open, outermost first.
  int64_t last = 0;                   // What a repeat would apply to.
  for (const std::string_view piece : Pieces(pattern)) {
    if (piece == "(") {
      groups.push_back(0);
    } else if (piece[0] == '{') {
      groups.back() += last * (Copies(piece) - 1);
      last *= Copies(piece);
    } else {
      last = 1;
      if (piece == ")" && groups.size() > 1) {
        last = groups.back();
        groups.pop_back();
      }
      groups.back() += last;
    }
    if (groups.back() >= kMostCounted) return kMostCounted;
  }
  return static_cast<int>(groups.front());
}

// The library lets "(ab+)?" match "b", and "(ab*|c){2,}" match "ccb". Where it
// makes no Regex of a pattern, "." can match a bare quote. And it fails late on
// long repeats.
std::optional<std::string> SoundPattern(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) return std::nullopt;
  std::vector<std::string_view> pieces = Pieces(pattern);
  if (!pieces.empty() && pieces.back() == "$") pieces.pop_back();
  if (!pieces.empty() && pieces.front() == "^") pieces.erase(pieces.begin());
  std::string sound = "(";
  bool after_group = false;
  for (const std::string_view piece : pieces) {
    if (after_group && piece.ends_with(",}")) return std::nullopt;
    sound += after_group && piece == "?" ? "{0,1}" : piece;
    after_group = piece == ")";
  }
  sound += ")x{0}";  // Leaves one final state: it merges several wrongly.
  const absl::StatusOr<Translation> alone = SchemaToEbnf(
      nlohmann::json{{"type", "string"}, {"pattern", sound}}.dump());
  if (!alone.ok() || !alone->warning.empty() ||
      !absl::StrContains(alone->ebnf, ", json_string=true)\n") ||
      !CanCompile(alone->ebnf)) {
    return std::nullopt;
  }
  return sound;
}

bool IsKnownFormat(std::string_view format) {
  return std::ranges::count(kLibraryFormats, format) > 0 ||
         FormatPattern(format).has_value();
}

std::optional<std::string> FormatPattern(std::string_view format) {
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string date =
      absl::StrCat(R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|)",
                   R"((0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|([1-9]\d)",
                   fourth, "|", fourth, "00)-02-29)");
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time =
      absl::StrCat(minute, R"(:[0-5]\d(\.\d+){0,1}(Z|[-+])", minute, ")");
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return absl::StrCat(date, "T", time);
  if (format == "ipv4") return absl::StrCat("(", byte, R"(\.){3})", byte);
  if (format != "ipv6") return std::nullopt;

  // Eight groups, or at most seven with "::" among them.
  const auto groups = [](int least, int most) -> std::string {
    if (most == 0) return "";
    return absl::StrCat("([0-9a-f]{1,4}(:[0-9a-f]{1,4}){",
                        std::max(least - 1, 0), ",", most - 1, "})",
                        least == 0 ? "{0,1}" : "");
  };
  std::string address = groups(8, 8);
  for (int before = 0; before < 8; ++before) {
    absl::StrAppend(&address, "|", groups(before, before),
                    "::", groups(0, 7 - before));
  }
  return address;
}

// `max_chars` counts both characters of an escape, so it errs on the safe side.
std::string LengthRules(const std::string& name, int least,
                        std::optional<int> most) {
  std::string rules =
      absl::StrCat(name, most ? absl::StrCat("[max_chars=", *most, "]") : "",
                   " ::= ", name, "_0\n");
  for (int count = 0; count <= least; ++count) {
    const std::string rest =
        absl::StrCat(name, "_", std::min(count + 1, least));
    absl::StrAppend(
        &rules, name, "_", count, " ::= ", count == least ? R"("" | )" : "",
        R"([^\0-\x1f"\\] )", rest, R"( | "\\" ["\\/bfnrt] )", rest, "\n");
  }
  return rules;
}

}  // namespace kdtree
