// From the options to the sizes of one rank. Nothing here allocates.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/start/memory_plan.h"
#include "engine/step/spec.h"
#include "kernels/backend.h"

namespace kdtree {

inline bool IsGpu(const Backend& backend) { return backend.name() != "cpu"; }

absl::StatusOr<Speculation> ChooseSpeculation(const EngineOptions& options);

// All but `limits.pages_per_slot`, which depends on memory.
absl::StatusOr<RankSpec> ChooseSpec(const EngineOptions& options,
                                    const TargetConfig& target,
                                    const std::optional<DraftConfig>& draft,
                                    Shard shard);

// The rank's own plan, for an equal part of the device.
absl::StatusOr<MemoryPlan> FitToDevice(const EngineOptions& options,
                                       const Backend& backend, RankSpec spec,
                                       int ranks_per_device = 1);

}  // namespace kdtree
