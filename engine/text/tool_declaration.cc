#include "engine/text/tool_declaration.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/status.h"
#include "engine/text/python_json.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;
using python::WriteJson;
using python::WriteValue;

// Far more than any context holds. Indentation can make TypeScript many times
// the size of its schema, so past this the tools are declared in JSON.
constexpr size_t kMaxTypeScriptBytes = size_t{8} << 20;

// The keywords that a comment reports for `schema`.
std::vector<std::string_view> LimitKeys(const Json& schema) {
  for (const char* key : {"$ref", "anyOf", "enum"}) {
    if (schema.contains(key)) return {};
  }
  const Json& type = Member(schema, "type");
  if (type == "string") return {"maxLength", "minLength", "pattern"};
  if (type == "number" || type == "integer") return {"maximum", "minimum"};
  if (type == "array") return {"maxItems", "minItems"};
  return {};
}

// Whether `value` may be in an enum of `type`. Python's booleans are integers.
bool FitsEnum(const Json& value, const Json& type) {
  if (value.is_null()) return true;
  if (type == "string") return value.is_string();
  if (type == "boolean") return value.is_boolean();
  if (type == "number") return value.is_boolean() || value.is_number();
  return type != "integer" || value.is_boolean() || value.is_number_integer();
}

class TypeScriptWriter {
 public:
  // Empty if some schema has no TypeScript form.
  std::optional<std::string> Write(const Json& tools) && {
    out_ = "# Tools\n\n## functions\nnamespace functions {\n";
    for (const Json& tool : tools) {
      if (ok()) Function(Member(tool, "function"));
    }
    if (!ok()) return std::nullopt;
    return std::move(out_) + "}\n";
  }

 private:
  bool ok() const { return possible_ && out_.size() <= kMaxTypeScriptBytes; }

  // Returns whether to go on.
  bool Require(bool condition) {
    possible_ &= condition;
    return ok();
  }

  void Indent(int depth) { out_.append(2 * depth, ' '); }

  void Function(const Json& function) {
    definitions_.clear();
    definition_order_.clear();
    refers_to_root_ = false;

    // The interfaces come first, but only writing the parameters finds them.
    const Json& root = Member(function, "parameters");
    const size_t start = out_.size();
    Object(root, 0);
    std::string parameters = out_.substr(start);
    if (!ok()) return;
    out_.resize(start);
    if (refers_to_root_) {
      parameters = "parameters";
      out_ += "interface parameters {";
      CloseFields(Fields(root, /*required_first=*/false, 1), 0);
      out_ += '\n';
    }
    for (const std::string& name : std::exchange(definition_order_, {})) {
      const Json& schema = *definitions_[name];
      Require(schema.is_object());
      Description(schema, 0);
      absl::StrAppend(&out_, "interface ", name, " ");
      Type(schema, 0);
      out_ += '\n';
    }
    Description(function, 0);
    absl::StrAppend(&out_, "type ",
                    Member(function, "name").get_ref<const std::string&>(),
                    " = (_: ", parameters, ") => any;\n");
  }

  void Description(const Json& schema, int depth) {
    const Json& text = Member(schema, "description");
    if (text.is_null() || !Require(text.is_string())) return;
    const auto& lines = text.get_ref<const std::string&>();
    if (lines.empty()) return;
    for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
      if (!ok()) return;
      if (!line.empty()) Indent(depth);
      absl::StrAppend(&out_, line.empty() ? "" : "// ", line, "\n");
    }
  }

  void Comments(const Json& schema, int depth) {
    Description(schema, depth);
    bool first = true;
    for (const std::string_view key : LimitKeys(schema)) {
      if (!schema.contains(key)) continue;
      if (first) Indent(depth);
      out_.append(std::exchange(first, false) ? "// " : ", ").append(key);
      out_ += ": ";
      WriteValue(Member(schema, key), out_);
    }
    if (!first) out_ += '\n';
  }

  void Type(const Json& schema, int depth) {
    if (!Require(schema.is_boolean() || schema.is_object())) return;
    const Json& type = Member(schema, "type");
    if (schema.is_boolean() || schema.empty()) {
      out_ += schema == false ? "null" : "any";
    } else if (schema.contains("$ref")) {
      Reference(Member(schema, "$ref"));
    } else if (schema.contains("anyOf")) {
      Alternatives(Member(schema, "anyOf"),
                   [&](const Json& one) { Type(one, depth); });
    } else if (schema.contains("enum")) {
      Enum(Member(schema, "enum"), type);
    } else if (type.is_array()) {
      Alternatives(type, [&](const Json& one) { ListedType(one); });
    } else if (type == "object") {
      Object(schema, depth);
    } else if (type == "array") {
      Array(Member(schema, "items"), depth);
    } else if (Require(type.is_string())) {
      out_ += type == "integer" ? "number" : type.get<std::string>();
    }
  }

  template <typename WriteOne>
  void Alternatives(const Json& list, const WriteOne& write_one) {
    if (!Require(list.is_array())) return;
    for (const Json& one : list) {
      if (&one != &list.front()) out_ += " | ";
      write_one(one);
    }
  }

  void Reference(const Json& target) {
    if (!Require(target.is_string())) return;
    if (target == "#") {
      refers_to_root_ = true;
      out_ += "parameters";
      return;
    }
    const auto& path = target.get_ref<const std::string&>();
    const std::string name = path.substr(path.rfind('/') + 1);
    Require(path.starts_with("#/$defs/") && definitions_.contains(name));
    out_ += name;
  }

  void Enum(const Json& values, const Json& types) {
    const Json* type = &types;
    if (types.is_array()) {
      const bool nullable =
          types.size() == 2 && (types[0] == "null" || types[1] == "null");
      if (!Require(types.size() == 1 || nullable)) return;
      type = types[0] == "null" ? &types.back() : &types.front();
    }
    Alternatives(values, [&](const Json& value) {
      Require(FitsEnum(value, *type));
      const char* quote = value.is_string() ? "\"" : "";
      out_ += quote;
      WriteValue(value, out_);
      out_ += quote;
    });
  }

  void ListedType(const Json& type) {
    constexpr std::pair<const char*, const char*> kNames[] = {
        {"string", "string"},   {"number", "number"}, {"integer", "number"},
        {"boolean", "boolean"}, {"null", "null"},     {"object", "{}"},
        {"array", "Array<any>"}};
    const auto* found = std::ranges::find_if(
        kNames, [&](const auto& name) { return type == name.first; });
    if (Require(found != std::end(kNames))) out_ += found->second;
  }

  void Array(const Json& items, int depth) {
    if (items.empty() || items == false) {
      out_ += "Array<any>";
      return;
    }
    out_ += "Array<\n";
    const size_t without_comments = out_.size();
    Comments(items, depth + 1);
    if (out_.size() == without_comments) {
      out_.pop_back();
      Type(items, depth);
    } else {
      Indent(depth + 1);
      Type(items, depth + 1);
      out_ += '\n';
      Indent(depth);
    }
    out_ += '>';
  }

  void Object(const Json& schema, int depth) {
    const Json& definitions = Member(schema, "$defs");
    if (!Require(definitions.empty() || definitions.is_object())) return;
    for (const auto& [name, definition] : definitions.items()) {
      if (definitions_.insert_or_assign(name, &definition).second) {
        definition_order_.push_back(name);
      }
    }
    out_ += '{';
    int fields = Fields(schema, /*required_first=*/true, depth + 1);
    if (const Json& rest = Member(schema, "additionalProperties");
        !rest.is_null()) {
      out_ += fields++ > 0 ? ",\n" : "\n";
      Indent(depth + 1);
      out_ += "[k: string]: ";
      if (rest == false) {
        out_ += "never";
      } else {
        Type(rest, depth + 1);
      }
    }
    CloseFields(fields, depth);
  }

  // Returns how many it wrote.
  int Fields(const Json& schema, bool required_first, int depth) {
    const Json& properties = Member(schema, "properties");
    if (!schema.contains("properties") || !Require(properties.is_object())) {
      return 0;
    }
    std::set<std::string_view> required;
    for (const Json& name : Member(schema, "required")) {
      if (name.is_string()) required.insert(name.get_ref<const std::string&>());
    }
    std::vector<std::string_view> names;
    for (const auto& member : properties.get_ref<const Json::object_t&>()) {
      names.push_back(member.first);
    }
    if (required_first) {
      std::stable_partition(
          names.begin(), names.end(),
          [&](std::string_view name) { return required.contains(name); });
    }
    int count = 0;
    for (const std::string_view name : names) {
      if (!ok()) break;
      out_ += count++ > 0 ? ",\n" : "\n";
      Field(name, Member(properties, name), required.contains(name), depth);
    }
    return count;
  }

  void CloseFields(int count, int depth) {
    if (count > 0) {
      out_ += '\n';
      Indent(depth);
    }
    out_ += '}';
  }

  void Field(std::string_view name, const Json& schema, bool required,
             int depth) {
    Comments(schema, depth);
    if (const Json& value = Member(schema, "default"); !value.is_null()) {
      Indent(depth);
      out_ += "// Default: ";
      value.is_string() ? WriteJson(value, " ", out_) : WriteValue(value, out_);
      out_ += '\n';
    }
    Indent(depth);
    out_.append(name).append(required ? ": " : "?: ");
    Type(schema, depth);
  }

  std::string out_;
  bool possible_ = true;
  // Of the function being written.
  std::map<std::string, const Json*> definitions_;
  std::vector<std::string> definition_order_;
  bool refers_to_root_ = false;
};

// The tools in the form of OpenAI's API.
absl::StatusOr<Json> ToJson(std::span<const Tool> tools) {
  Json list = Json::array();
  for (const Tool& tool : tools) {
    Json function;
    function["name"] = tool.name;
    if (tool.description) function["description"] = *tool.description;
    if (tool.strict) function["strict"] = *tool.strict;
    if (!tool.parameters.empty()) {
      ASSIGN_OR_RETURN(
          function["parameters"],
          ParseJsonObject(tool.parameters,
                          absl::StrCat("tools[", list.size(), "].parameters")));
    }
    Json& entry = list.emplace_back();
    entry["type"] = "function";
    entry["function"] = std::move(function);
  }
  return list;
}

}  // namespace

absl::StatusOr<std::string> DeclareTools(std::span<const Tool> tools,
                                         ToolSyntax syntax) {
  ASSIGN_OR_RETURN(const Json list, ToJson(tools));
  if (syntax == ToolSyntax::kTypeScript) {
    if (auto text = TypeScriptWriter().Write(list)) return *std::move(text);
  }
  std::string text;
  WriteJson(list, "", text);
  return text;
}

}  // namespace kdtree
