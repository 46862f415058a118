// What the ranks must have in common before they can work as one.
#pragma once

#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/start/memory_plan.h"
#include "kernels/rendezvous.h"

namespace kdtree {

// All of these are collective.

// Fails on the leader, naming the rank and the flag or file, unless all have
// one model and the same options for it. Weights are compared by samples.
absl::Status CheckSameSetup(const EngineOptions& options, Rendezvous& ranks);

// Shrinks each rank's own plan to the least context and pools among them.
absl::StatusOr<MemoryPlan> AgreeOnMemory(MemoryPlan plan,
                                         const EngineOptions& options,
                                         Rendezvous& ranks);

absl::Status AwaitAllRanks(const EngineOptions& options, Rendezvous& ranks);

}  // namespace kdtree
