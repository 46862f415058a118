// A schema's bounds on numbers, where the library's own reading would be wrong.
#pragma once

#include <optional>

#include "nlohmann/json_fwd.hpp"

namespace kdtree {

// An object of the bounds in `schema`, in a form that the library enforces, if
// there is one.
std::optional<nlohmann::json> SoundBounds(const nlohmann::json& schema,
                                          bool integer);

}  // namespace kdtree
