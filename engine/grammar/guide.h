// Holds an answer to a form. Reasoning is free, and the markers of a reply (see
// reply_parser.h) are followed here, by their ids. Only what lies between them
// goes to a grammar, so each schema is compiled alone, and once.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/grammar/library.h"
#include "engine/grammar/token_classes.h"

namespace kdtree {

struct Constraint {
  enum class Reasoning { kNone, kMayBegin, kBegun };

  std::shared_ptr<const TokenClasses> tokens;
  Reasoning reasoning = Reasoning::kNone;
  GrammarPtr answer;   // Null for any text.
  GrammarPtr call_id;  // Null if no tool may be called.
  std::map<std::string, GrammarPtr> arguments;  // By the names in those ids.
  bool must_call = false;
};

class Guide {
 public:
  // A tree of tokens. Node 0 is where the guide stands, and its entries are not
  // read. Parents come before their children.
  struct Draft {
    std::span<const int32_t> tokens;
    std::span<const int32_t> parents;
  };
  using Visit = std::function<void(int node, std::span<const uint32_t> mask)>;

  explicit Guide(std::shared_ptr<const Constraint> constraint);

  // Moves past `token`, unless it is not allowed here.
  [[nodiscard]] bool Push(int32_t token) { return Advance(state_, token); }

  // Shows `visit` the tokens that may follow each node. It leaves out a node
  // that may not be reached, and one after which either every token may come or
  // none. No mask is empty.
  void ForEachMask(const Draft& draft, const Visit& visit);

 private:
  enum class Part {
    kReasoning,
    kAnswer,
    kSection,
    kCallId,
    kArguments,
    kAfterCalls,
    kEnded,  // Only `ignore_eos` gets past here, and then nothing is barred.
  };

  struct State {
    Part part = Part::kAnswer;
    bool may_think = false;
    bool begun = false;  // The part has a token; for a section, a call.
    int blanks = 0;      // Tokens of white space, in a row.
    std::string call_id;
    std::shared_ptr<Matcher> matcher;  // Copies of a state share it.
  };

  // A marker that may come next, and the part that it opens.
  struct Exit {
    int32_t token;
    Part part;
  };

  std::vector<Exit> Exits(const State& state) const;
  bool TakesText(const State& state) const;
  State Enter(Part part, const State& from) const;
  bool Advance(State& state, int32_t token) const;
  bool Fill(const State& state, std::vector<uint32_t>& mask) const;
  void Walk(const State& state, int node, const Draft& draft,
            const Visit& visit, std::vector<uint32_t>& mask) const;

  std::shared_ptr<const Constraint> constraint_;
  State state_;
};

}  // namespace kdtree
