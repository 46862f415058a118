#pragma once

#include "nlohmann/json.hpp"

namespace kdtree::load {

// Null if `json` is no object or has no such member.
inline const nlohmann::json& Member(const nlohmann::json& json,
                                    const char* name) {
  static const nlohmann::json null;
  const auto found = json.find(name);
  return found == json.end() ? null : *found;
}

}  // namespace kdtree::load
