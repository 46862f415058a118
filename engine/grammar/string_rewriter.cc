#include "engine/grammar/string_rewriter.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "engine/grammar/schema.h"
#include "engine/grammar/strings.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

// No answer comes near it.
constexpr double kLongest = 1e9;

}  // namespace

std::string FormatOf(const Json& schema) {
  const Json format = schema.value("format", Json());
  if (!format.is_string()) return "";
  return IsKnownFormat(format.get<std::string>()) ? format.get<std::string>()
                                                  : "";
}

std::optional<std::string> StringRewriter::PatternFor(
    const Json& schema, const std::string& place) {
  const std::optional<int> least = Length(schema, "minLength", place);
  const std::optional<int> most = Length(schema, "maxLength", place);
  std::optional<std::string> pattern = GivenPattern(schema, place);
  const std::string format = FormatOf(schema);
  // No format allows an empty string.
  if (least.value_or(0) > (format.empty() || pattern ? 0 : 1) || most) {
    if (pattern) {
      faults_.PassOver(place, "a length beside pattern");
    } else {
      if (!format.empty()) faults_.PassOver(place, "a length beside format");
      pattern = StandIn(least.value_or(0), most, place);
    }
  }
  if (pattern) return pattern;
  const std::optional<std::string> own = FormatPattern(format);
  return own ? SoundPattern(*own) : std::nullopt;
}

std::string StringRewriter::WithLengthRules(const std::string& ebnf) const {
  return absl::StrReplaceAll(ebnf, stand_ins_) + length_rules_;
}

std::optional<int> StringRewriter::Length(const Json& schema,
                                          const char* keyword,
                                          const std::string& place) {
  const Json& length = Member(schema, keyword);
  if (length.is_number() && length >= 0) {
    return static_cast<int>(std::min(length.get<double>(), kLongest));
  }
  if (!length.is_null())
    faults_.Refuse(place, std::string(keyword) + " is no count");
  return std::nullopt;
}

// A string with a pattern can hold no escape. One that is not anchored tends
// to be on free text, where that would do more harm than the pattern good.
std::optional<std::string> StringRewriter::GivenPattern(
    const Json& schema, const std::string& place) {
  const Json& given = Member(schema, "pattern");
  if (given.is_null()) return std::nullopt;
  if (given.is_string()) {
    const std::string whole = WholePattern(given);
    if ((faults_.strict() || given == whole) &&
        Afford(CountPatternCharacters(whole), place)) {
      if (auto sound = SoundPattern(whole)) return sound;
    }
  }
  faults_.PassOver(place, "the pattern " + Excerpt(given));
  return std::nullopt;
}

// A pattern that holds the place of our own rules for these lengths.
std::string StringRewriter::StandIn(int least, std::optional<int> most,
                                    const std::string& place) {
  if (most && least > *most)
    faults_.Refuse(place, "minLength is above maxLength");
  if (!Afford(least, place)) least = 0;
  std::string name =
      absl::StrCat("length_", least, "_", most.value_or(INT_MAX));
  const std::string call =
      absl::StrCat("Regex(\"", name, "\", json_string=true)");
  if (stand_ins_.emplace(call, name).second) {
    length_rules_ += LengthRules(name, least, most);
  }
  return name;
}

bool StringRewriter::Afford(int characters, const std::string& place) {
  if (characters > kMaxCountedCharacters - counted_) {
    faults_.PassOver(place,
                     absl::StrCat("counting more than ", kMaxCountedCharacters,
                                  " characters in patterns and minLength"));
    return false;
  }
  counted_ += characters;
  return true;
}

}  // namespace kdtree
