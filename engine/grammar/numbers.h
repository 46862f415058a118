// A schema's numbers, where the library's own reading would be wrong.
#pragma once

#include <optional>

#include "nlohmann/json_fwd.hpp"

namespace kdtree {

// An object of the bounds in `schema`, in a form that the library enforces, if
// there is one.
std::optional<nlohmann::json> SoundBounds(const nlohmann::json& schema,
                                          bool integer);

// Whether `value` is, or has within it, a number beyond the range of int64_t.
// Such an integer would be rounded to a double on its way into the grammar.
bool HoldsHugeNumber(const nlohmann::json& value);

}  // namespace kdtree
