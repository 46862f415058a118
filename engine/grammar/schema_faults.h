#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "nlohmann/json.hpp"

namespace kdtree {

// Keeps the first reason to refuse a schema, with its place.
class SchemaFaults {
 public:
  explicit SchemaFaults(bool strict) : strict_(strict) {}

  bool strict() const { return strict_; }
  const absl::Status& status() const { return status_; }

  void Refuse(const std::string& place, const std::string& why) {
    status_.Update(
        absl::InvalidArgumentError(absl::StrCat(why, " at ", Excerpt(place))));
  }

  // For `what` is left out of the grammar, which only a strict schema minds.
  void PassOver(const std::string& place, const std::string& what) {
    if (strict_) Refuse(place, what + " is not supported");
  }

 private:
  const bool strict_;
  absl::Status status_;
};

}  // namespace kdtree
