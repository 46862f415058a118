// Typed access to the JSON of a request.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "nlohmann/json_fwd.hpp"

namespace kdtree {

// One object of a request. Null counts as unset. An unfit value reads as unset
// and records an error that starts with its path, so a caller reads all that it
// needs and then checks the status once.
class Fields {
 public:
  using Json = nlohmann::json;

  // `object`, `order` and `first_error` must outlive this.
  Fields(const Json& object, const KeyOrder& order, absl::Status& first_error,
         std::string prefix = "");

  const Json& Any(std::string_view key);
  std::optional<bool> Bool(std::string_view key);
  std::optional<std::string> String(std::string_view key);
  // Any value as JSON text, with its keys in the client's order.
  std::optional<std::string> Text(std::string_view key);
  std::optional<float> Number(std::string_view key);
  std::optional<int32_t> Integer(std::string_view key);  // Takes 4.0 for 4.
  std::vector<int32_t> Integers(std::string_view key);
  Fields Object(std::string_view key);  // Has no fields if it is unset.
  void ForEachObject(std::string_view key,
                     const std::function<void(Fields&)>& read);

  // For `list`, which is the value of `key` or a part of it.
  std::vector<int32_t> ToIntegers(std::string_view key, const Json& list);

  // The keys that are set.
  std::vector<std::string_view> Keys() const;

  // For fields that cannot change the answer.
  void Ignore(std::initializer_list<std::string_view> keys);

  // For an unsupported field: only the value that asks for nothing may be set.
  void RequireNeutral(std::string_view key, const Json& neutral);

  // Refuses any field that is set and has not been read or ignored.
  void RefuseUnread();

  // Records "PATH: WHY".
  void Refuse(std::string_view key, const std::string& why);

 private:
  // Null unless the value is set and `fits`.
  const Json* Typed(std::string_view key, bool (*fits)(const Json&),
                    const char* kind);

  const Json& object_;
  const KeyOrder& order_;
  absl::Status& first_error_;
  std::string prefix_;  // The path that leads here, with a dot after it.
  std::vector<std::string_view> read_;
};

}  // namespace kdtree
