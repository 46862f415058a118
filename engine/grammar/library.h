// All that we use of XGrammar. None of its types or exceptions gets past here.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "engine/text/tokenizer.h"

namespace kdtree {

// A language over one vocabulary's ordinary tokens. Immutable.
struct Grammar;
using GrammarPtr = std::shared_ptr<const Grammar>;

size_t SizeInBytes(const Grammar& grammar);

struct Translation {
  std::string ebnf;
  std::string warning;  // The first, if part of the schema was passed over.
};

// Objects get only the properties that they list, in that order.
absl::StatusOr<Translation> SchemaToEbnf(const std::string& schema);

// Tries it with a vocabulary of one token, which is quick.
bool CanCompile(const std::string& ebnf);

// Thread-safe. Rules that it has seen before cost next to nothing.
class EbnfCompiler {
 public:
  EbnfCompiler(const Tokenizer& tokenizer, int vocab_size);
  ~EbnfCompiler();

  absl::StatusOr<GrammarPtr> Compile(const std::string& ebnf) const;

 private:
  struct Library;
  const std::unique_ptr<Library> library_;
};

// A place in a grammar's language.
class Matcher {
 public:
  explicit Matcher(const Grammar& grammar);
  ~Matcher();

  // Returns false, and stays where it is, if `token` cannot come next.
  bool Push(int32_t token);
  void Pop();

  // Whether the text may end here.
  bool complete() const;

  // Sets the bits of the tokens that can come next, and clears the others.
  void Fill(std::span<uint32_t> mask);

 private:
  struct Library;
  const std::unique_ptr<Library> library_;
};

}  // namespace kdtree
