// From a JSON Schema to a grammar, all of whose texts fit it.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace kdtree {

inline constexpr size_t kMaxSchemaBytes = size_t{1} << 20;
inline constexpr size_t kMaxSchemaValues = 20'000;
inline constexpr int kMaxSubschemas = 2000;
inline constexpr size_t kMaxProperties = 512;  // Of one object.

// Of all property names and listed values. From about 100 KB on, the library
// takes quadratic time.
inline constexpr size_t kMaxLiteralBytes = size_t{64} << 10;

// The library recurses on each byte of a property's name.
inline constexpr size_t kMaxNameBytes = 1024;

// Each character that a pattern or `minLength` counts out costs a pass over the
// vocabulary. This is for all of them in one schema.
inline constexpr int kMaxCountedCharacters = 1024;

struct SchemaOptions {
  // Whether to refuse what cannot be enforced, or to leave it out.
  bool strict = true;
  bool object = false;  // The type of a root that names none.
};

// Returns EBNF. An error gives the place in the schema, if it can.
absl::StatusOr<std::string> TranslateSchema(const std::string& schema,
                                            SchemaOptions options);

}  // namespace kdtree
