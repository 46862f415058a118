#pragma once

#include <map>
#include <optional>
#include <string>

#include "engine/grammar/schema_faults.h"
#include "nlohmann/json_fwd.hpp"

namespace kdtree {

// Empty if `schema` has none, or one that is only a note.
std::string FormatOf(const nlohmann::json& schema);

// Turns what one schema's strings must be into patterns that the library
// enforces.
class StringRewriter {
 public:
  explicit StringRewriter(SchemaFaults& faults) : faults_(faults) {}

  // Nothing if the string is free, or if its format is left to the library. For
  // lengths it is a stand-in, which WithLengthRules replaces.
  std::optional<std::string> PatternFor(const nlohmann::json& schema,
                                        const std::string& place);

  // Completes the library's translation of the whole schema.
  std::string WithLengthRules(const std::string& ebnf) const;

 private:
  std::optional<int> Length(const nlohmann::json& schema, const char* keyword,
                            const std::string& place);
  std::optional<std::string> GivenPattern(const nlohmann::json& schema,
                                          const std::string& place);
  std::string StandIn(int least, std::optional<int> most,
                      const std::string& place);
  bool Afford(int characters, const std::string& place);

  SchemaFaults& faults_;
  std::map<std::string, std::string> stand_ins_;  // In EBNF, to their rules.
  std::string length_rules_;
  int counted_ = 0;  // Characters, against kMaxCountedCharacters.
};

}  // namespace kdtree
