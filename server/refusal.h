// The error for a request's field, or a flag, that is at fault: "FIELD: WHY".
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace kdtree {

template <typename... Pieces>
absl::Status Refuse(std::string_view field, const Pieces&... why) {
  return absl::InvalidArgumentError(
      absl::StrCat(std::string(field), ": ", why...));
}

inline absl::Status CheckCount(std::string_view field, size_t count,
                               size_t limit) {
  if (count <= limit) return absl::OkStatus();
  return Refuse(field, "has ", count, " entries, and the limit is ", limit);
}

}  // namespace kdtree
