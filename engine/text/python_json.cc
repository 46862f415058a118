#include "engine/text/python_json.h"

#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace kdtree::python {
namespace {

using Json = nlohmann::json;

std::string SpellFloat(double value) {
  const bool fixed =
      value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  char digits[32];
  const auto format =
      fixed ? std::chars_format::fixed : std::chars_format::scientific;
  std::string text(digits,
                   std::to_chars(digits, std::end(digits), value, format).ptr);
  if (fixed && text.find('.') == text.npos) text += ".0";
  return text;
}

}  // namespace

void WriteJson(const Json& value, const char* gap, std::string& out) {
  if (value.is_number_float()) {
    out += SpellFloat(value.get<double>());
  } else if (value.is_primitive()) {
    out += value.dump(-1, ' ', false, Json::error_handler_t::replace);
  } else {
    out += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) absl::StrAppend(&out, ",", gap);
      if (value.is_object()) {
        WriteJson(item.key(), gap, out);
        absl::StrAppend(&out, ":", gap);
      }
      WriteJson(*item, gap, out);
    }
    out += value.is_object() ? '}' : ']';
  }
}

void WriteValue(const Json& value, std::string& out) {
  if (value.is_string()) {
    out += value.get_ref<const std::string&>();
  } else if (value.is_boolean()) {
    out += value.get<bool>() ? "True" : "False";
  } else if (value.is_null()) {
    out += "None";
  } else {
    WriteJson(value, " ", out);
  }
}

}  // namespace kdtree::python
