#include "engine/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <memory>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/check.h"
#include "base/status.h"
#include "engine/text/utf8.h"

namespace kdtree {
namespace {

constexpr int kMaxPartLength = 400'000;
constexpr int kMaxRunLength = 25'000;

// Python's str.isspace: Unicode's White_Space, and U+001C to U+001F.
bool IsSpace(char32_t c) {
  if (c < 0x80) return (c >= 0x09 && c <= 0x0D) || (c >= 0x1C && c <= 0x20);
  return c == 0x85 || c == 0xA0 || c == 0x1680 ||
         (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 ||
         c == 0x202F || c == 0x205F || c == 0x3000;
}

// Kimi's pattern, in PCRE2's terms. The obvious spellings differ from it:
// \p{Han} also takes CJK punctuation, and \s takes U+180E. The letter classes
// are complements, since a lookahead per letter overflows the JIT's stack.
std::string PiecePattern() {
  const std::string space = R"(\p{White_Space})";
  const std::string not_letter = R"(\p{N}\p{P}\p{S}\p{Z}\p{C}\p{sc=Han})";
  const std::string upper = R"([^\p{Ll})" + not_letter + "]";
  const std::string lower = R"([^\p{Lu}\p{Lt})" + not_letter + "]";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  const std::string alternatives[] = {
      R"(\p{sc=Han}+)",
      lead + upper + "*" + lower + "+" + contraction,
      lead + upper + "+" + lower + "*" + contraction,
      R"(\p{N}{1,3})",
      " ?[^" + space + R"(\p{L}\p{N}]+[\r\n]*)",
      space + R"(*[\r\n]+)",
      space + "+(?![^" + space + "])",
      space + "+",
  };
  return absl::StrJoin(alternatives, "|");
}

PCRE2_SPTR CodeUnits(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.data());
}

using Pattern = std::shared_ptr<const pcre2_code>;

// Null if it is not valid.
Pattern CompilePattern(const std::string& pattern, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(CodeUnits(pattern), pattern.size(),
                                   PCRE2_UTF | PCRE2_UCP | options, &error,
                                   &offset, /*ccontext=*/nullptr);
  // Where the JIT is not available, matching is slower and gives the same.
  if (code != nullptr) pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return {code, pcre2_code_free};
}

using Match = std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)>;

Match MakeMatch() {
  return {pcre2_match_data_create(/*ovecsize=*/1, /*gcontext=*/nullptr),
          pcre2_match_data_free};
}

absl::Status MatchError(int result) {
  return absl::InternalError(
      absl::StrCat("splitting text failed with PCRE2 error ", result));
}

absl::Status SplitInTurn(std::span<const Pattern> patterns,
                         std::string_view text, pcre2_match_data* match,
                         absl::FunctionRef<void(std::string_view)> visit) {
  if (text.empty()) return absl::OkStatus();
  if (patterns.empty()) {
    visit(text);
    return absl::OkStatus();
  }
  const auto go_on = [&](size_t first, size_t end) {
    return SplitInTurn(patterns.subspan(1), text.substr(first, end - first),
                       match, visit);
  };
  for (size_t at = 0; at < text.size();) {
    const int result = pcre2_match(
        patterns[0].get(), CodeUnits(text), text.size(), at,
        PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match, /*mcontext=*/nullptr);
    if (result == PCRE2_ERROR_NOMATCH) return go_on(at, text.size());
    if (result < 0) return MatchError(result);
    const size_t first = pcre2_get_ovector_pointer(match)[0];
    const size_t end = pcre2_get_ovector_pointer(match)[1];
    RETURN_IF_ERROR(go_on(at, first));
    RETURN_IF_ERROR(go_on(first, end));
    at = end;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string_view>> CutIntoParts(
    std::string_view text) {
  std::vector<std::string_view> parts;
  size_t start = 0;
  int run_length = 0;
  bool run_is_space = false;
  for (size_t at = 0, count = 0; at < text.size(); ++count) {
    const Utf8Sequence next = FirstSequence(text.substr(at));
    if (next.kind != Utf8Sequence::Kind::kCharacter) {
      return absl::InvalidArgumentError(
          absl::StrCat("the text is not UTF-8 at byte ", at));
    }
    if (IsSpace(next.code_point) != run_is_space) {
      run_is_space = !run_is_space;
      run_length = 0;
    }
    if (run_length == kMaxRunLength ||
        (count > 0 && count % kMaxPartLength == 0)) {
      parts.push_back(text.substr(start, at - start));
      start = at;
      run_length = 0;
    }
    ++run_length;
    at += next.size;
  }
  parts.push_back(text.substr(start));
  return parts;
}

absl::Status ForEachPiece(std::string_view part,
                          absl::FunctionRef<void(std::string_view)> visit) {
  static const Pattern& pattern =
      *new Pattern(CompilePattern(PiecePattern(), PCRE2_ANCHORED));
  CHECK(pattern != nullptr);
  const Match match = MakeMatch();
  // Some alternative takes every character, so the pieces leave no gaps.
  while (!part.empty()) {
    const int result = pcre2_match(pattern.get(), CodeUnits(part), part.size(),
                                   /*startoffset=*/0, PCRE2_NO_UTF_CHECK,
                                   match.get(), /*mcontext=*/nullptr);
    if (result < 0) return MatchError(result);
    const size_t size = pcre2_get_ovector_pointer(match.get())[1];
    visit(part.substr(0, size));
    part.remove_prefix(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<PatternSplitter> PatternSplitter::Compile(
    const std::vector<std::string>& patterns) {
  PatternSplitter splitter;
  for (const std::string& pattern : patterns) {
    // The first rule keeps an escaped backslash from starting an escape.
    splitter.patterns_.push_back(CompilePattern(
        absl::StrReplaceAll(pattern, {{R"(\\)", R"(\\)"},
                                      {R"(\s)", R"(\p{White_Space})"},
                                      {R"(\S)", R"(\P{White_Space})"}}),
        PCRE2_NEVER_BACKSLASH_C));
    if (splitter.patterns_.back() != nullptr) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "pattern ", splitter.patterns_.size(), " is not a regular expression"));
  }
  return splitter;
}

absl::Status PatternSplitter::ForEachPiece(
    std::string_view text,
    absl::FunctionRef<void(std::string_view)> visit) const {
  return SplitInTurn(patterns_, text, MakeMatch().get(), visit);
}

}  // namespace kdtree
