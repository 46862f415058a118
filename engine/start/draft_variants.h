// Implementations of DFlash disagree on two points, and a checkpoint seldom
// says which it was trained with. The wrong one lowers acceptance and nothing
// else.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/options.h"
#include "engine/schedule/warm_up.h"

namespace kdtree {

class Tokenizer;

// The variants that neither the flags nor the config rule out; at least one.
// `config` is null without a drafter. Refuses a flag that cannot apply.
absl::StatusOr<std::vector<DraftVariant>> ListVariants(
    const EngineOptions& options, const DraftConfig* config);

// The one that is most accepted on built-in prompts. `tokenizer` may be null.
absl::StatusOr<DraftVariant> ChooseVariant(
    const IdleRunner& idle, std::span<const DraftVariant> variants,
    const DraftConfig& config, const Tokenizer* tokenizer);

}  // namespace kdtree
