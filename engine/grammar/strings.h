// A schema's patterns and lengths of strings, where the library's own reading
// would be wrong.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace kdtree {

// A schema's pattern may match anywhere in a string. This one matches the
// whole, and is the same if `pattern` is anchored at both ends.
std::string WholePattern(const std::string& pattern);

// At least the characters that `pattern` has with its repeats written out, up
// to a million.
int CountPatternCharacters(std::string_view pattern);

// `pattern` in a form that the library matches rightly, and without breaking
// the string's JSON, if there is one.
std::optional<std::string> SoundPattern(std::string_view pattern);

// Whether the library or FormatPattern has this format.
bool IsKnownFormat(std::string_view format);

// Our own pattern for a format of which the library's allows wrong values, such
// as the 31st of April.
std::optional<std::string> FormatPattern(std::string_view format);

// EBNF for the inside of a string, as the rule `name` and its helpers. The
// library's allows no escape, so no quote or line break, but raw control
// characters, and takes seconds to compile.
std::string LengthRules(const std::string& name, int least,
                        std::optional<int> most);

}  // namespace kdtree
