#include "base/settings.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

// The elements of a list, or else the value itself.
std::span<const Json> Elements(const Json& value) {
  if (value.is_array()) return value.get_ref<const Json::array_t&>();
  return {&value, 1};
}

bool Fits(const Json& value, Settings::Range range) {
  if (!value.is_number()) return false;
  const double number = value.get<double>();
  return number >= range.min && number <= range.max &&
         std::fmod(number, range.multiple_of) == 0;
}

std::string Describe(Settings::Range range) {
  return absl::StrCat(range.multiple_of == 1
                          ? "an integer"
                          : absl::StrCat("a multiple of ", range.multiple_of),
                      " from ", range.min, " to ", range.max);
}

}  // namespace

struct Settings::File {
  std::filesystem::path path;
  Json root;
  absl::Status status;
};

absl::StatusOr<Settings> Settings::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Json root, ReadJsonObject(path));
  const auto file = std::make_shared<File>(File{path, std::move(root)});
  return Settings(file, file->root, "");
}

Settings::Settings(std::shared_ptr<File> file, const Json& object,
                   std::string prefix)
    : file_(std::move(file)), object_(&object), prefix_(std::move(prefix)) {}

absl::Status Settings::status() const { return file_->status; }

const Json& Settings::At(std::string_view key) const {
  return Member(*object_, key);
}

bool Settings::Has(std::string_view key) const { return !At(key).is_null(); }

bool Settings::IsObject(std::string_view key) const {
  return At(key).is_object();
}

std::vector<std::string> Settings::Keys() const {
  std::vector<std::string> keys;
  for (const auto& member : object_->items()) keys.push_back(member.key());
  return keys;
}

Settings Settings::Object(std::string_view key) const {
  if (!IsObject(key)) Refuse(key, "must be an object");
  return {file_, At(key), prefix_ + std::string(key) + '.'};
}

std::vector<Settings> Settings::Objects(std::string_view key) const {
  std::vector<Settings> objects;
  for (const Json& element : Elements(At(key))) {
    if (!element.is_object()) {
      Refuse(key, "each value must be an object");
      return {};
    }
    objects.push_back(
        {file_, element,
         absl::StrCat(prefix_, std::string(key), "[", objects.size(), "].")});
  }
  return objects;
}

bool Settings::Bool(std::string_view key) const {
  if (At(key).is_boolean()) return At(key).get<bool>();
  Refuse(key, "must be true or false");
  return false;
}

std::string Settings::String(std::string_view key) const {
  if (At(key).is_string()) return At(key).get<std::string>();
  Refuse(key, "must be a string");
  return "";
}

double Settings::Number(std::string_view key, double min, double max) const {
  if (At(key).is_number()) {
    const double number = At(key).get<double>();
    if (number >= min && number <= max) return number;
  }
  Refuse(key, absl::StrCat("must be a number from ", min, " to ", max));
  return 0;
}

int Settings::Integer(std::string_view key, Range range) const {
  if (Fits(At(key), range)) return At(key).get<int>();
  Refuse(key, "must be " + Describe(range));
  return 0;
}

std::vector<int> Settings::Integers(std::string_view key, Range range) const {
  std::vector<int> integers;
  for (const Json& element : Elements(At(key))) {
    if (!Fits(element, range)) {
      Refuse(key, "each value must be " + Describe(range));
      return {};
    }
    integers.push_back(element.get<int>());
  }
  return integers;
}

std::vector<std::string> Settings::Strings(std::string_view key) const {
  std::vector<std::string> strings;
  for (const Json& element : Elements(At(key))) {
    if (!element.is_string()) {
      Refuse(key, "each value must be a string");
      return {};
    }
    strings.push_back(element.get<std::string>());
  }
  return strings;
}

void Settings::Require(std::string_view key,
                       std::initializer_list<Scalar> supported) const {
  std::vector<Json> choices;
  std::vector<std::string> spellings;
  for (const Scalar& scalar : supported) {
    choices.push_back(
        std::visit([](auto value) { return Json(value); }, scalar));
    spellings.push_back(Excerpt(choices.back()));
  }
  const auto is_choice = [&](const Json& value) {
    return std::ranges::find(choices, value) != choices.end();
  };
  const std::span<const Json> values = Elements(At(key));
  if (values.empty() || !std::ranges::all_of(values, is_choice)) {
    Refuse(key, absl::StrCat("only ", absl::StrJoin(spellings, " or "),
                             " is supported"));
  }
}

void Settings::RequireIfSet(std::string_view key,
                            std::initializer_list<Scalar> supported) const {
  if (Has(key)) Require(key, supported);
}

void Settings::Refuse(std::string_view key, const std::string& why) const {
  if (!file_->status.ok()) return;
  file_->status = absl::InvalidArgumentError(absl::StrCat(
      file_->path.string(), ": ", prefix_, std::string(key), " is ",
      object_->contains(key) ? Excerpt(At(key)) : "missing", ", but ", why));
}

}  // namespace kdtree
