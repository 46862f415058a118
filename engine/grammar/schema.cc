// The library passes over much that it does not know, in silence. So it gets
// the schema rewritten, with only what it is known to enforce.
#include "engine/grammar/schema.h"

#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"
#include "engine/grammar/library.h"
#include "engine/grammar/numbers.h"
#include "engine/grammar/schema_faults.h"
#include "engine/grammar/string_rewriter.h"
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

// The library has a rule for each count at each property.
constexpr size_t kMaxCountedProperties = 32;

// The rewritten schema is text, since a Json would sort its properties.
std::string Entry(const std::string& key, const std::string& value) {
  return absl::StrCat(Json(key).dump(), ":", value);
}

std::string Braces(const std::vector<std::string>& entries) {
  return absl::StrCat("{", absl::StrJoin(entries, ","), "}");
}

std::string Brackets(const std::vector<std::string>& items) {
  return absl::StrCat("[", absl::StrJoin(items, ","), "]");
}

bool AsksNothing(std::string_view keyword, const Json& value) {
  return (keyword == "uniqueItems" && value == false) ||
         (keyword == "minProperties" && value == 0) ||
         (keyword == "propertyNames" && value == Json{{"type", "string"}});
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
      : root_(root),
        order_(order),
        options_(options),
        faults_(options.strict),
        strings_(faults_) {}

  absl::StatusOr<std::string> Translate() {
    const std::string root = Rewrite(root_, "#");
    std::vector<std::string> definitions;
    for (size_t i = 0; i < targets_.size(); ++i) {
      const auto [place, schema] = targets_[i];
      definitions.push_back(Entry(absl::StrCat(i), Rewrite(*schema, place)));
    }
    RETURN_IF_ERROR(faults_.status());
    ASSIGN_OR_RETURN(
        const Translation translation,
        SchemaToEbnf(Braces({Entry("allOf", Brackets({root})),
                             Entry("$defs", Braces(definitions))})));
    if (options_.strict && !translation.warning.empty()) {
      return absl::InvalidArgumentError(translation.warning);
    }
    return strings_.WithLengthRules(translation.ebnf);
  }

 private:
  std::string Rewrite(const Json& schema, const std::string& place) {
    if (++subschemas_ > kMaxSubschemas) {
      faults_.Refuse("#",
                     absl::StrCat("more than ", kMaxSubschemas, " subschemas"));
    }
    if (!faults_.status().ok() || !schema.is_object()) {
      if (!schema.is_boolean()) faults_.Refuse(place, "no schema");
      return schema == false ? "false" : "{}";
    }
    for (const char* keyword : kUnsupportedKeywords) {
      if (schema.contains(keyword) && !AsksNothing(keyword, schema[keyword])) {
        faults_.PassOver(place, keyword);
      }
    }
    // Beside properties, alternatives tend only to say which are required.
    const char* whole = nullptr;
    for (const char* keyword : kWholeKeywords) {
      if (!schema.contains(keyword)) continue;
      if (whole == nullptr && !schema.contains("properties")) {
        whole = keyword;
      } else {
        faults_.PassOver(place, absl::StrCat(keyword, " beside ",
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
      faults_.PassOver(place, absl::StrCat(other, " beside ", keyword));
    }
    if (!FormatOf(schema).empty())
      faults_.PassOver(place, "format beside " + keyword);
    const Json& value = schema[keyword];
    const Json type = schema.value("type", Json());
    const auto check_type = [&](const Json& part) {
      if (type.is_null() || (part.contains("type") && part["type"] == type)) {
        return;
      }
      faults_.PassOver(place, "type beside " + keyword);
    };
    if (keyword == "$ref") {
      const std::optional<size_t> target = Resolve(value);
      if (!target) {
        faults_.PassOver(place, "$ref to " + Excerpt(value));
        return RewriteTypes(schema, place);
      }
      check_type(*targets_[*target].second);
      return absl::StrCat(R"({"$ref":"#/$defs/)", *target, "\"}");
    }
    if ((keyword == "const" || keyword == "enum") && HoldsHugeNumber(value)) {
      faults_.PassOver(
          place, keyword + " with a number beyond 64-bit signed integers");
      return RewriteTypes(schema, place);
    }
    if (keyword == "const") return RewriteValues({&value, 1}, type);
    if (!value.is_array() || value.empty()) {
      faults_.Refuse(place, keyword + " lists nothing");
      return "{}";
    }
    if (keyword == "enum") {
      return RewriteValues(value.get_ref<const Json::array_t&>(), type);
    }
    if (keyword == "allOf" && value.size() > 1) {
      faults_.PassOver(place, "allOf with several schemas");
      return RewriteTypes(schema, place);
    }
    for (const Json& part : value) check_type(part);
    return Braces({Entry(keyword, RewriteList(value, place + "/" + keyword))});
  }

  std::string RewriteValues(std::span<const Json> values, const Json& type) {
    std::vector<std::string> fitting;
    for (const Json& value : values) {
      if (type.is_null() || HasType(value, type)) {
        fitting.push_back(Literal(order_.Dump(value)));
      }
    }
    return Braces({Entry("enum", Brackets(fitting)), Serial()});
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
      std::vector<std::string> entries = {Entry("type", type.dump())};
      if (type == "object") AddObject(schema, place, entries);
      if (type == "array") AddArray(schema, place, entries);
      if (type == "string") AddString(schema, place, entries);
      if (type == "number" || type == "integer") {
        AddNumber(schema, type == "integer", place, entries);
      }
      alternatives.push_back(Braces(entries));
    }
    if (alternatives.empty()) faults_.Refuse(place, "type lists nothing");
    if (alternatives.size() == 1) return alternatives[0];
    return Braces({Entry("anyOf", Brackets(alternatives))});
  }

  // An object that lists properties gets no others, unless it asks for them.
  void AddObject(const Json& schema, const std::string& place,
                 std::vector<std::string>& entries) {
    const Json& listed = Member(schema, "properties");
    const Json& required = Member(schema, "required");
    if ((!listed.is_null() && !listed.is_object()) ||
        (!required.is_null() && !required.is_array())) {
      return faults_.Refuse(place, "properties or required has the wrong type");
    }
    const Json& others = Member(schema, "additionalProperties");
    const std::string other =
        others.is_null() ? "true"
                         : Rewrite(others, place + "/additionalProperties");
    std::vector<std::string> properties;
    const auto add = [&](const std::string& name, const std::string& value) {
      if (name.size() > kMaxNameBytes) {
        faults_.Refuse(
            place, absl::StrCat("a name of over ", kMaxNameBytes, " bytes"));
      }
      properties.push_back(Entry(Literal(name), value));
    };
    for (const std::string* name : order_.Keys(listed)) {
      add(*name, Rewrite(listed[*name], place + "/properties/" + *name));
    }
    std::set<std::string> unlisted;
    for (const Json& name : required) {
      if (!name.is_string())
        return faults_.Refuse(place, "required lists no name");
      if (listed.contains(name) || !unlisted.insert(name).second) continue;
      add(name.get<std::string>(),
          others.is_null() ? other : Rewrite(others, place));
    }
    entries.push_back(Entry("properties", Braces(properties)));
    if (!others.is_null() || listed.empty()) {
      entries.push_back(Entry("additionalProperties", other));
    }
    if (properties.size() > kMaxProperties) {
      faults_.Refuse(place,
                     absl::StrCat("more than ", kMaxProperties, " properties"));
    } else if (properties.size() <= kMaxCountedProperties) {
      Copy(schema, {"maxProperties"}, entries);
    } else if (schema.contains("maxProperties")) {
      faults_.PassOver(place, "maxProperties among so many");
    }
    Copy(schema, {"required"}, entries);
    entries.push_back(Serial());
  }

  void AddArray(const Json& schema, const std::string& place,
                std::vector<std::string>& entries) {
    const Json& items = Member(schema, "items");
    if (items.is_array()) faults_.PassOver(place, "a list as items");
    entries.push_back(Entry("items", items.is_null() || items.is_array()
                                         ? "true"
                                         : Rewrite(items, place + "/items")));
    if (const Json& prefix = Member(schema, "prefixItems"); prefix.is_array()) {
      entries.push_back(
          Entry("prefixItems", RewriteList(prefix, place + "/prefixItems")));
    }
    Copy(schema, {"minItems", "maxItems"}, entries);
  }

  void AddNumber(const Json& schema, bool integer, const std::string& place,
                 std::vector<std::string>& entries) {
    Copy(schema, {"multipleOf"}, entries);
    const std::optional<Json> bounds = SoundBounds(schema, integer);
    if (!bounds) return faults_.PassOver(place, "this range of numbers");
    for (const auto& bound : bounds->items()) {
      entries.push_back(Entry(bound.key(), bound.value().dump()));
    }
  }

  void AddString(const Json& schema, const std::string& place,
                 std::vector<std::string>& entries) {
    if (const auto pattern = strings_.PatternFor(schema, place)) {
      entries.push_back(Entry("pattern", Json(*pattern).dump()));
    } else if (!FormatOf(schema).empty()) {
      Copy(schema, {"format"}, entries);
    }
  }

  // Counts text that the grammar will spell out.
  std::string Literal(std::string text) {
    if ((literal_bytes_ += text.size()) > kMaxLiteralBytes) {
      faults_.Refuse("#", absl::StrCat("more than ", kMaxLiteralBytes,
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

  static void Copy(const Json& schema,
                   std::initializer_list<const char*> keywords,
                   std::vector<std::string>& entries) {
    for (const char* keyword : keywords) {
      if (!schema.contains(keyword)) continue;
      entries.push_back(Entry(keyword, schema[keyword].dump()));
    }
  }

  using Target = std::pair<std::string, const Json*>;  // With its place.

  const Json& root_;
  const KeyOrder& order_;
  const SchemaOptions options_;
  SchemaFaults faults_;
  StringRewriter strings_;
  std::vector<Target> targets_;  // Of references.
  size_t literal_bytes_ = 0;
  int subschemas_ = 0;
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
