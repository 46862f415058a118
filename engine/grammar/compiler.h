#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "engine/grammar/library.h"
#include "engine/grammar/token_classes.h"

namespace kdtree {

struct GrammarSource {
  enum class Kind {
    kSchema,           // Enforced in full, or refused.
    kStrictArguments,  // The same, and an object unless it says otherwise.
    kArguments,        // As much as can be enforced; at least an object.
    kEbnf,
  };

  // For "functions.NAME:NUMBER".
  static GrammarSource CallIds(std::span<const std::string> names);

  bool operator<(const GrammarSource& other) const {
    return std::tie(kind, text) < std::tie(other.kind, other.text);
  }

  Kind kind = Kind::kSchema;
  std::string text;
};

// Compiles grammars for one vocabulary, and keeps the ones last used.
// Thread-safe, and no call waits for another's compiling.
class GrammarCompiler {
 public:
  GrammarCompiler(const Tokenizer& tokenizer, int vocab_size);

  // Takes milliseconds as a rule, and seconds at worst, unless Has(source).
  absl::StatusOr<GrammarPtr> Compile(const GrammarSource& source);
  bool Has(const GrammarSource& source) const;

  const std::shared_ptr<const TokenClasses>& tokens() const { return tokens_; }

 private:
  struct Entry {
    GrammarPtr grammar;
    size_t bytes = 0;
    uint64_t last_use = 0;
  };

  absl::StatusOr<GrammarPtr> Build(const GrammarSource& source) const;
  void Keep(const GrammarSource& source, const GrammarPtr& grammar);

  const std::shared_ptr<const TokenClasses> tokens_;
  const EbnfCompiler ebnf_;

  mutable std::mutex mutex_;  // Guards what follows.
  std::map<GrammarSource, Entry> kept_;
  size_t kept_bytes_ = 0;
  uint64_t uses_ = 0;
};

}  // namespace kdtree
