// JSON that we did not write.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace kdtree {

class File;

inline constexpr size_t kMaxJsonBytes = 100'000'000;
inline constexpr size_t kMaxJsonDepth = 64;

// The order in which a document's text had its keys, which its objects do not
// keep. It serves any part of that document, until that is changed.
class KeyOrder {
 public:
  void Add(const std::string& key) { places_.emplace(&key, places_.size()); }

  // None if `value` is no object.
  std::vector<const std::string*> Keys(const nlohmann::json& value) const;
  std::string Dump(const nlohmann::json& value) const;

 private:
  std::unordered_map<const std::string*, size_t> places_;
};

// Parses an object. Refuses a repeated key, and text past the limits above.
// A value takes many times its text in memory, so `max_values` bounds that.
// Errors name `source`.
absl::StatusOr<nlohmann::json> ParseJsonObject(
    std::string_view text, const std::filesystem::path& source,
    size_t max_values = kMaxJsonBytes, KeyOrder* order = nullptr);

absl::StatusOr<nlohmann::json> ReadJsonObject(
    const std::filesystem::path& path);
absl::StatusOr<nlohmann::json> ReadJsonObject(const File& file, size_t offset,
                                              size_t bytes);

// Null if `object` has no such member, or is no object.
const nlohmann::json& Member(const nlohmann::json& object,
                             std::string_view key);

// `value` for an error message: escaped, and cut short if it is long.
std::string Excerpt(const nlohmann::json& value);

}  // namespace kdtree
