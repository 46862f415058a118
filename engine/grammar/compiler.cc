#include "engine/grammar/compiler.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "engine/grammar/schema.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

// A usual schema takes 200 KB with Kimi's vocabulary.
constexpr size_t kMaxKeptBytes = size_t{512} << 20;
constexpr size_t kMaxKeptGrammars = 4096;

}  // namespace

// A string of JSON is one of EBNF too.
GrammarSource GrammarSource::CallIds(std::span<const std::string> names) {
  const auto quote = [](std::string* out, const std::string& name) {
    out->append(nlohmann::json(name).dump());
  };
  return {Kind::kEbnf, absl::StrCat(R"(root ::= "functions." ()",
                                    absl::StrJoin(names, " | ", quote),
                                    R"() ":" [0-9]{1,6})")};
}

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab_size)
    : tokens_(std::make_shared<TokenClasses>(tokenizer, vocab_size)),
      ebnf_(tokenizer, vocab_size) {}

absl::StatusOr<GrammarPtr> GrammarCompiler::Compile(
    const GrammarSource& source) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = kept_.find(source); found != kept_.end()) {
      found->second.last_use = ++uses_;
      return found->second.grammar;
    }
  }
  absl::StatusOr<GrammarPtr> grammar = Build(source);
  if (!grammar.ok() && source.kind == GrammarSource::Kind::kArguments) {
    grammar = Build({source.kind, "{}"});
  }
  if (grammar.ok()) Keep(source, *grammar);
  return grammar;
}

bool GrammarCompiler::Has(const GrammarSource& source) const {
  const std::lock_guard lock(mutex_);
  return kept_.contains(source);
}

absl::StatusOr<GrammarPtr> GrammarCompiler::Build(
    const GrammarSource& source) const {
  using enum GrammarSource::Kind;
  if (source.kind == kEbnf) return ebnf_.Compile(source.text);
  ASSIGN_OR_RETURN(
      const std::string ebnf,
      TranslateSchema(source.text, {.strict = source.kind != kArguments,
                                    .object = source.kind != kSchema}));
  return ebnf_.Compile(ebnf);
}

void GrammarCompiler::Keep(const GrammarSource& source,
                           const GrammarPtr& grammar) {
  const size_t bytes = source.text.size() + SizeInBytes(*grammar);
  const std::lock_guard lock(mutex_);
  if (!kept_.try_emplace(source, Entry{grammar, bytes, ++uses_}).second) return;
  kept_bytes_ += bytes;
  while (kept_bytes_ > kMaxKeptBytes || kept_.size() > kMaxKeptGrammars) {
    const auto oldest = std::ranges::min_element(
        kept_, {}, [](const auto& entry) { return entry.second.last_use; });
    kept_bytes_ -= oldest->second.bytes;
    kept_.erase(oldest);
  }
}

}  // namespace kdtree
