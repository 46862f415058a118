// The validator's part that turns a request's schemas and tools into the form
// that the engine holds its answer to.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/grammar/compiler.h"
#include "server/request/client_request.h"

namespace kdtree {

// Whether Validate would compile a grammar for `prompt` with these settings.
// Then it must not run on a thread that serves other requests.
bool NeedsCompiling(const ClientRequest& settings, const Prompt& prompt,
                    const Engine& engine);

// The grammars that a request needs, not yet compiled.
struct ConstraintSources {
  struct Function {
    std::string name;
    std::string field;  // To blame.
    GrammarSource arguments;
  };

  static absl::StatusOr<ConstraintSources> Of(const ClientRequest& settings,
                                              const Prompt& prompt,
                                              const Engine& engine);

  // Null for a free answer.
  absl::StatusOr<std::shared_ptr<const Constraint>> Compile(
      const std::optional<ReplyOptions>& reply, const Engine& engine) const;

  std::optional<GrammarSource> answer;
  std::optional<GrammarSource> call_id;
  std::vector<Function> functions;  // That may be called.
  bool must_call = false;
};

}  // namespace kdtree
