// JSON values as Python writes them.
#pragma once

#include <string>

#include "nlohmann/json_fwd.hpp"

namespace kdtree::python {

// As json.dumps, with `gap` after each comma and colon.
void WriteJson(const nlohmann::json& value, const char* gap, std::string& out);

// A scalar as print has it, and anything else as JSON.
void WriteValue(const nlohmann::json& value, std::string& out);

}  // namespace kdtree::python
