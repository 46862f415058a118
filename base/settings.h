// Typed access to a JSON file of settings, such as config.json.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json_fwd.hpp"

namespace kdtree {

// One object of the file. Reading a missing or unfit value gives a zero value
// and records an error that names the file, the key and the value, so a caller
// reads all that it needs and then checks status() once. Null counts as
// missing.
class Settings {
 public:
  struct Range {
    int min = 0;
    int max = 0;
    int multiple_of = 1;
  };
  using Scalar = std::variant<bool, int, std::string_view>;

  static absl::StatusOr<Settings> Read(const std::filesystem::path& path);

  // The first error recorded anywhere in the file.
  absl::Status status() const;

  bool Has(std::string_view key) const;
  bool IsObject(std::string_view key) const;
  std::vector<std::string> Keys() const;

  // Null if the key is missing.
  const nlohmann::json& At(std::string_view key) const;

  Settings Object(std::string_view key) const;
  std::vector<Settings> Objects(std::string_view key) const;
  bool Bool(std::string_view key) const;
  std::string String(std::string_view key) const;
  double Number(std::string_view key, double min, double max) const;
  // Takes 40.0 for 40.
  int Integer(std::string_view key, Range range) const;
  // Takes a lone integer for a list of one.
  std::vector<int> Integers(std::string_view key, Range range) const;
  std::vector<std::string> Strings(std::string_view key) const;

  // The value, or each element of a list, must be one of `supported`.
  void Require(std::string_view key,
               std::initializer_list<Scalar> supported) const;
  void RequireIfSet(std::string_view key,
                    std::initializer_list<Scalar> supported) const;

  // Records "FILE: KEY is VALUE, but WHY".
  void Refuse(std::string_view key, const std::string& why) const;

 private:
  struct File;

  Settings(std::shared_ptr<File> file, const nlohmann::json& object,
           std::string prefix);

  std::shared_ptr<File> file_;
  const nlohmann::json* object_;
  std::string prefix_;  // The keys that lead here, each followed by a dot.
};

}  // namespace kdtree
