// The library passes over much that it does not know, in silence. So it gets
// the schema rewritten, with only what it is known to enforce.
#include "engine/grammar/schema.h"

#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"
#include "engine/grammar/library.h"
#include "engine/grammar/numbers.h"
#include "engine/grammar/strings.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

// The keywords that restrict one type. Any that is in neither list is a note.
constexpr std::pair<const char*, const char*> kTypeKeywords[] = {
    {"properties", "object"},
    {"required", "object"},
    {"additionalProperties", "object"},
    {"maxProperties", "object"},
    {"items", "array"},
    {"prefixItems", "array"},
    {"minItems", "array"},
    {"maxItems", "array"},
    {"pattern", "string"},
    {"minLength", "string"},
    {"maxLength", "string"},
    {"minimum", "number"},
    {"maximum", "number"},
    {"exclusiveMinimum", "number"},
    {"exclusiveMaximum", "number"},
    {"multipleOf", "number"}};

// Each of these stands for the whole schema. The first is used.
constexpr const char* kWholeKeywords[] = {"$ref",  "const", "enum",
                                          "anyOf", "oneOf", "allOf"};

constexpr const char* kUnsupportedKeywords[] = {"$dynamicRef",
                                                "$recursiveRef",
                                                "contains",
                                                "dependencies",
                                                "dependentRequired",
                                                "dependentSchemas",
                                                "if",
                                                "minProperties",
                                                "not",
                                                "patternProperties",
                                                "propertyNames",
                                                "unevaluatedItems",
                                                "unevaluatedProperties",
                                                "uniqueItems"};

// Of a string. No answer comes near it.
constexpr double kLongest = 1e9;

// The library has a rule for each count at each property.
constexpr size_t kMaxCountedProperties = 32;

std::string Member(const std::string& key, const std::string& value) {
  return absl::StrCat(Json(key).dump(), ":", value);
}

std::string Braces(const std::vector<std::string>& members) {
  return absl::StrCat("{", absl::StrJoin(members, ","), "}");
}

std::string Brackets(const std::vector<std::string>& items) {
  return absl::StrCat("[", absl::StrJoin(items, ","), "]");
}

bool AsksNothing(std::string_view keyword, const Json& value) {
  return (keyword == "uniqueItems" && value == false) ||
         (keyword == "minProperties" && value == 0) ||
         (keyword == "propertyNames" && value == Json{{"type", "string"}});
}

// Empty if it has none, or one that is only a note.
std::string FormatOf(const Json& schema) {
  const Json format = schema.value("format", Json());
  if (!format.is_string()) return "";
  return IsKnownFormat(format.get<std::string>()) ? format.get<std::string>()
                                                  : "";
}

// A lone type iterates as a list of one.
bool HasType(const Json& value, const Json& types) {
  return std::any_of(types.begin(), types.end(), [&](const Json& type) {
    return type == value.type_name() ||
           (type == "integer" && value.is_number_integer());
  });
}

class Rewriter {
 public:
  Rewriter(const Json& root, const KeyOrder& order, SchemaOptions options)
      : root_(root), order_(order), options_(options) {}

  absl::StatusOr<std::string> Translate() {
    const std::string root = Rewrite(root_, "#");
    std::vector<std::string> definitions;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const auto [place, schema] = targets_[i];
      definitions.push_back(Member(absl::StrCat(i), Rewrite(*schema, place)));
    }
    RETURN_IF_ERROR(status_);
    ASSIGN_OR_RETURN(
        const Translation translation,
        SchemaToEbnf(Braces({Member("allOf", Brackets({root})),
                             Member("$defs", Braces(definitions))})));
    if (options_.strict && !translation.warning.empty()) {
      return absl::InvalidArgumentError(translation.warning);
    }
    return absl::StrReplaceAll(translation.ebnf, stand_ins_) + length_rules_;
  }

 private:
  void Refuse(const std::string& place, const std::string& why) {
    status_.Update(
        absl::InvalidArgumentError(absl::StrCat(why, " at ", Excerpt(place))));
  }

  void PassOver(const std::string& place, const std::string& what) {
    if (options_.strict) Refuse(place, what + " is not supported");
  }

  std::string Rewrite(const Json& schema, const std::string& place) {
    if (++subschemas_ > kMaxSubschemas) {
      Refuse("#", absl::StrCat("more than ", kMaxSubschemas, " subschemas"));
    }
    if (!status_.ok() || !schema.is_object()) {
      if (!schema.is_boolean()) Refuse(place, "no schema");
      return schema == false ? "false" : "{}";
    }
    for (const char* keyword : kUnsupportedKeywords) {
      if (schema.contains(keyword) && !AsksNothing(keyword, schema[keyword])) {
        PassOver(place, keyword);
      }
    }
    // Beside properties, alternatives tend only to say which are required.
    const char* whole = nullptr;
    for (const char* keyword : kWholeKeywords) {
      if (!schema.contains(keyword)) continue;
      if (whole == nullptr && !schema.contains("properties")) {
        whole = keyword;
      } else {
        PassOver(place, absl::StrCat(keyword, " beside ",
                                     whole ? whole : "properties"));
      }
    }
    return whole ? RewriteWhole(schema, whole, place)
                 : RewriteTypes(schema, place);
  }

  std::string RewriteWhole(const Json& schema, const std::string& keyword,
                           const std::string& place) {
    for (const auto& [other, type] : kTypeKeywords) {
      if (!schema.contains(other)) continue;
      PassOver(place, absl::StrCat(other, " beside ", keyword));
    }
    if (!FormatOf(schema).empty()) PassOver(place, "format beside " + keyword);
    const Json& value = schema[keyword];
    const Json type = schema.value("type", Json());
    const auto check_type = [&](const Json& part) {
      if (type.is_null() || (part.contains("type") && part["type"] == type)) {
        return;
      }
      PassOver(place, "type beside " + keyword);
    };
    if (keyword == "$ref") {
      const std::optional<size_t> target = Resolve(value);
      if (!target) {
        PassOver(place, "$ref to " + Excerpt(value));
        return RewriteTypes(schema, place);
      }
      check_type(*targets_[*target].second);
      return absl::StrCat(R"({"$ref":"#/$defs/)", *target, "\"}");
    }
    if (keyword == "const") return RewriteValues({&value, 1}, type);
    if (!value.is_array() || value.empty()) {
      Refuse(place, keyword + " lists nothing");
      return "{}";
    }
    if (keyword == "enum") {
      return RewriteValues(value.get_ref<const Json::array_t&>(), type);
    }
    if (keyword == "allOf" && value.size() > 1) {
      PassOver(place, "allOf with several schemas");
      return RewriteTypes(schema, place);
    }
    for (const Json& part : value) check_type(part);
    return Braces({Member(keyword, RewriteList(value, place + "/" + keyword))});
  }

  std::string RewriteValues(std::span<const Json> values, const Json& type) {
    std::vector<std::string> fitting;
    for (const Json& value : values) {
      if (type.is_null() || HasType(value, type)) {
        fitting.push_back(Literal(order_.Dump(value)));
      }
    }
    return Braces({Member("enum", Brackets(fitting)), Serial()});
  }

  std::string RewriteList(const Json& schemas, const std::string& place) {
    std::vector<std::string> parts;
    for (const Json& schema : schemas) {
      parts.push_back(Rewrite(schema, absl::StrCat(place, "/", parts.size())));
    }
    return Brackets(parts);
  }

  std::string RewriteTypes(const Json& schema, const std::string& place) {
    Json types = schema.value("type", Json());
    if (types.is_null() && options_.object && &schema == &root_)
      types = "object";
    for (const auto& [keyword, type] : kTypeKeywords) {
      if (types.is_null() && schema.contains(keyword)) types = type;
    }
    if (types.is_null()) return "{}";
    std::set<std::string> seen;
    std::vector<std::string> alternatives;
    for (const Json& type : types) {
      if (!seen.insert(type.dump()).second) continue;
      std::vector<std::string> members = {Member("type", type.dump())};
      if (type == "object") AddObject(schema, place, members);
      if (type == "array") AddArray(schema, place, members);
      if (type == "string") AddString(schema, place, members);
      if (type == "number" || type == "integer") {
        AddNumber(schema, type == "integer", place, members);
      }
      alternatives.push_back(Braces(members));
    }
    if (alternatives.empty()) Refuse(place, "type lists nothing");
    if (alternatives.size() == 1) return alternatives[0];
    return Braces({Member("anyOf", Brackets(alternatives))});
  }

  // An object that lists properties gets no others, unless it asks for them.
  void AddObject(const Json& schema, const std::string& place,
                 std::vector<std::string>& members) {
    const Json& listed = Find(schema, "properties");
    const Json& required = Find(schema, "required");
    if ((!listed.is_null() && !listed.is_object()) ||
        (!required.is_null() && !required.is_array())) {
      return Refuse(place, "properties or required has the wrong type");
    }
    const Json& others = Find(schema, "additionalProperties");
    const std::string other =
        others.is_null() ? "true"
                         : Rewrite(others, place + "/additionalProperties");
    std::vector<std::string> properties;
    const auto add = [&](const std::string& name, const std::string& value) {
      if (name.size() > kMaxNameBytes) {
        Refuse(place, absl::StrCat("a name of over ", kMaxNameBytes, " bytes"));
      }
      properties.push_back(Member(Literal(name), value));
    };
    for (const std::string* name : order_.Keys(listed)) {
      add(*name, Rewrite(listed[*name], place + "/properties/" + *name));
    }
    std::set<std::string> unlisted;
    for (const Json& name : required) {
      if (!name.is_string()) return Refuse(place, "required lists no name");
      if (listed.contains(name) || !unlisted.insert(name).second) continue;
      add(name.get<std::string>(),
          others.is_null() ? other : Rewrite(others, place));
    }
    members.push_back(Member("properties", Braces(properties)));
    if (!others.is_null() || listed.empty()) {
      members.push_back(Member("additionalProperties", other));
    }
    if (properties.size() > kMaxProperties) {
      Refuse(place, absl::StrCat("more than ", kMaxProperties, " properties"));
    } else if (properties.size() <= kMaxCountedProperties) {
      Copy(schema, {"maxProperties"}, members);
    } else if (schema.contains("maxProperties")) {
      PassOver(place, "maxProperties among so many");
    }
    Copy(schema, {"required"}, members);
    members.push_back(Serial());
  }

  void AddArray(const Json& schema, const std::string& place,
                std::vector<std::string>& members) {
    const Json& items = Find(schema, "items");
    if (items.is_array()) PassOver(place, "a list as items");
    members.push_back(Member("items", items.is_null() || items.is_array()
                                          ? "true"
                                          : Rewrite(items, place + "/items")));
    if (const Json& prefix = Find(schema, "prefixItems"); prefix.is_array()) {
      members.push_back(
          Member("prefixItems", RewriteList(prefix, place + "/prefixItems")));
    }
    Copy(schema, {"minItems", "maxItems"}, members);
  }

  void AddNumber(const Json& schema, bool integer, const std::string& place,
                 std::vector<std::string>& members) {
    Copy(schema, {"multipleOf"}, members);
    const std::optional<Json> bounds = SoundBounds(schema, integer);
    if (!bounds) return PassOver(place, "this range of numbers");
    for (const auto& bound : bounds->items()) {
      members.push_back(Member(bound.key(), bound.value().dump()));
    }
  }

  void AddString(const Json& schema, const std::string& place,
                 std::vector<std::string>& members) {
    const std::optional<int> least = Length(schema, "minLength", place);
    const std::optional<int> most = Length(schema, "maxLength", place);
    std::optional<std::string> pattern = Pattern(schema, place);
    const std::string format = FormatOf(schema);
    // No format allows an empty string.
    if (least.value_or(0) > (format.empty() || pattern ? 0 : 1) || most) {
      if (pattern) {
        PassOver(place, "a length beside pattern");
      } else {
        if (!format.empty()) PassOver(place, "a length beside format");
        pattern = StandIn(least.value_or(0), most, place);
      }
    }
    if (const auto own = FormatPattern(format); own && !pattern) {
      pattern = SoundPattern(*own);
    }
    if (pattern) {
      members.push_back(Member("pattern", Json(*pattern).dump()));
    } else if (!format.empty()) {
      Copy(schema, {"format"}, members);
    }
  }

  std::optional<int> Length(const Json& schema, const char* keyword,
                            const std::string& place) {
    const Json& length = Find(schema, keyword);
    if (length.is_number() && length >= 0) {
      return static_cast<int>(std::min(length.get<double>(), kLongest));
    }
    if (!length.is_null()) Refuse(place, std::string(keyword) + " is no count");
    return std::nullopt;
  }

  // A string with a pattern can hold no escape. One that is not anchored tends
  // to be on free text, where that would do more harm than the pattern good.
  std::optional<std::string> Pattern(const Json& schema,
                                     const std::string& place) {
    const Json& given = Find(schema, "pattern");
    if (given.is_null()) return std::nullopt;
    if (given.is_string()) {
      const std::string whole = WholePattern(given);
      if ((options_.strict || given == whole) &&
          Afford(CountPatternCharacters(whole), place)) {
        if (auto sound = SoundPattern(whole)) return sound;
      }
    }
    PassOver(place, "the pattern " + Excerpt(given));
    return std::nullopt;
  }

  // A pattern that holds the place of our own rules for these lengths.
  std::string StandIn(int least, std::optional<int> most,
                      const std::string& place) {
    if (most && least > *most) Refuse(place, "minLength is above maxLength");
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

  bool Afford(int characters, const std::string& place) {
    if (characters > kMaxCountedCharacters - counted_) {
      PassOver(place, absl::StrCat("counting more than ", kMaxCountedCharacters,
                                   " characters in patterns and minLength"));
      return false;
    }
    counted_ += characters;
    return true;
  }

  // Counts text that the grammar will spell out.
  std::string Literal(std::string text) {
    if ((literal_bytes_ += text.size()) > kMaxLiteralBytes) {
      Refuse("#", absl::StrCat("more than ", kMaxLiteralBytes,
                               " bytes of names and listed values"));
    }
    return text;
  }

  // Returns the index in `targets_` of what `reference` points to.
  std::optional<size_t> Resolve(const Json& reference) try {
    const std::string place = reference;
    if (!place.starts_with('#')) return std::nullopt;
    const Json* schema = &root_.at(Json::json_pointer(place.substr(1)));
    const auto known = std::ranges::find(targets_, schema, &Target::second);
    const size_t index = known - targets_.begin();
    if (known == targets_.end()) targets_.emplace_back(place, schema);
    return index;
  } catch (const Json::exception&) {
    return std::nullopt;
  }

  // The library takes two schemas for one if they differ only in the order of
  // keys, or in keys such as "title", even where those name properties.
  std::string Serial() { return absl::StrCat(R"("serial":)", ++serials_); }

  static const Json& Find(const Json& schema, const char* keyword) {
    static const Json kAbsent;
    return schema.contains(keyword) ? schema[keyword] : kAbsent;
  }

  static void Copy(const Json& schema,
                   std::initializer_list<const char*> keywords,
                   std::vector<std::string>& members) {
    for (const char* keyword : keywords) {
      if (!schema.contains(keyword)) continue;
      members.push_back(Member(keyword, schema[keyword].dump()));
    }
  }

  using Target = std::pair<std::string, const Json*>;  // With its place.

  const Json& root_;
  const KeyOrder& order_;
  const SchemaOptions options_;
  absl::Status status_;
  std::vector<Target> targets_;                   // Of references.
  std::map<std::string, std::string> stand_ins_;  // In EBNF, to their rules.
  std::string length_rules_;
  size_t literal_bytes_ = 0;
  int subschemas_ = 0;
  int counted_ = 0;
  int serials_ = 0;
};

}  // namespace

absl::StatusOr<std::string> TranslateSchema(const std::string& schema,
                                            SchemaOptions options) {
  if (schema.size() > kMaxSchemaBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("more than ", kMaxSchemaBytes, " bytes"));
  }
  KeyOrder order;
  ASSIGN_OR_RETURN(const Json root,
                   ParseJsonObject(schema, "schema", kMaxSchemaValues, &order));
  return Rewriter(root, order, options).Translate();
}

}  // namespace kdtree
