#include "server/openai/fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxQuotedKeyBytes = 100;

const Json& Null() {
  static const Json kNull;
  return kNull;
}

template <typename T>
bool InRangeOf(const Json& value) {
  return value.is_number() &&
         std::abs(value.get<double>()) <= std::numeric_limits<T>::max();
}

bool IsInteger(const Json& value) {
  return InRangeOf<int32_t>(value) && std::fmod(value.get<double>(), 1) == 0;
}

template <typename T>
std::optional<T> As(const Json* value) {
  return value ? std::optional(value->get<T>()) : std::nullopt;
}

}  // namespace

Fields::Fields(const Json& object, const KeyOrder& order,
               absl::Status& first_error, std::string prefix)
    : object_(object),
      order_(order),
      first_error_(first_error),
      prefix_(std::move(prefix)) {}

const Json& Fields::Any(std::string_view key) {
  const auto member = object_.find(key);
  if (member == object_.end()) return Null();
  read_.push_back(member.key());
  return *member;
}

const Json* Fields::Typed(std::string_view key, bool (*fits)(const Json&),
                          const char* kind) {
  const Json& value = Any(key);
  if (value.is_null() || !first_error_.ok()) return nullptr;
  if (fits(value)) return &value;
  Refuse(key, absl::StrCat("must be ", kind, ", not ", Excerpt(value)));
  return nullptr;
}

std::optional<bool> Fields::Bool(std::string_view key) {
  return As<bool>(Typed(
      key, [](const Json& value) { return value.is_boolean(); },
      "true or false"));
}

std::optional<std::string> Fields::String(std::string_view key) {
  return As<std::string>(Typed(
      key, [](const Json& value) { return value.is_string(); }, "a string"));
}

std::optional<std::string> Fields::Text(std::string_view key) {
  const Json& value = Any(key);
  return value.is_null() ? std::nullopt : std::optional(order_.Dump(value));
}

std::optional<float> Fields::Number(std::string_view key) {
  return As<float>(Typed(key, InRangeOf<float>, "a 32-bit number"));
}

std::optional<int32_t> Fields::Integer(std::string_view key) {
  return As<int32_t>(Typed(key, IsInteger, "a 32-bit integer"));
}

std::vector<int32_t> Fields::Integers(std::string_view key) {
  const Json& list = Any(key);
  return list.is_null() ? std::vector<int32_t>() : ToIntegers(key, list);
}

std::vector<int32_t> Fields::ToIntegers(std::string_view key,
                                        const Json& list) {
  if (list.is_array() && std::all_of(list.begin(), list.end(), IsInteger)) {
    return list.get<std::vector<int32_t>>();
  }
  Refuse(key, "must be a list of 32-bit integers, not " + Excerpt(list));
  return {};
}

Fields Fields::Object(std::string_view key) {
  const Json* object = Typed(
      key, [](const Json& value) { return value.is_object(); }, "an object");
  return {object ? *object : Null(), order_, first_error_,
          prefix_ + std::string(key) + '.'};
}

void Fields::ForEachObject(std::string_view key,
                           const std::function<void(Fields&)>& read) {
  const Json* list = Typed(
      key, [](const Json& value) { return value.is_array(); }, "a list");
  for (size_t i = 0; list && i < list->size() && first_error_.ok(); ++i) {
    const std::string place = absl::StrCat(std::string(key), "[", i, "]");
    if (!(*list)[i].is_object()) return Refuse(place, "must be an object");
    Fields element((*list)[i], order_, first_error_, prefix_ + place + '.');
    read(element);
  }
}

std::vector<std::string_view> Fields::Keys() const {
  std::vector<std::string_view> keys;
  for (auto member = object_.begin(); member != object_.end(); ++member) {
    if (!member->is_null()) keys.push_back(member.key());
  }
  return keys;
}

void Fields::Ignore(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) Any(key);
}

void Fields::RequireNeutral(std::string_view key, const Json& neutral) {
  const Json& value = Any(key);
  if (value.is_null() || value == neutral) return;
  Refuse(key, neutral.is_null()
                  ? "is not supported"
                  : absl::StrCat("only ", Excerpt(neutral),
                                 " is supported, not ", Excerpt(value)));
}

void Fields::RefuseUnread() {
  for (const std::string_view key : Keys()) {
    if (std::ranges::count(read_, key) == 0) {
      return Refuse(key, "is not supported");
    }
  }
}

void Fields::Refuse(std::string_view key, const std::string& why) {
  first_error_.Update(absl::InvalidArgumentError(absl::StrCat(
      prefix_, std::string(key.substr(0, kMaxQuotedKeyBytes)), ": ", why)));
}

}  // namespace kdtree
