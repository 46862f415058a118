// Brings the ranks from their options to their first step. Each one joins the
// others, opens the model, plans its memory, loads its share and warms up.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/model/shard.h"
#include "engine/options.h"
#include "engine/step/peers.h"
#include "engine/step/rank.h"
#include "kernels/backend.h"

namespace kdtree {

// Starts rank 0 and the scheduler, while every other rank is in Follow. A
// failure on any rank ends `peers`.
absl::StatusOr<std::unique_ptr<Engine>> Lead(
    const EngineOptions& options, const std::shared_ptr<Peers>& peers);

// Loads this rank's share, runs steps until the group ends, and returns why.
absl::Status Follow(const EngineOptions& options, Peers& peers);

// Returns what is to run the steps in place of `group`, whose leader is `rank`.
using WrapRunner = std::function<absl::StatusOr<std::unique_ptr<StepRunner>>(
    Rank& rank, std::unique_ptr<StepRunner> group)>;

// For tests and benchmarks: Lead and Follow on `backend`, whatever
// `options.device` says. Without `peers` the rank serves `shard` alone.
// `draft_hook` runs on rank 0's thread; see Rank::set_draft_hook.
absl::StatusOr<std::unique_ptr<Engine>> StartEngineOn(
    std::unique_ptr<Backend> backend, const EngineOptions& options,
    Shard shard = {}, Rank::DraftHook draft_hook = nullptr,
    std::shared_ptr<Peers> peers = nullptr, const WrapRunner& wrap = nullptr);
absl::Status FollowOn(Backend& backend, EngineOptions options, Peers& peers);

}  // namespace kdtree
