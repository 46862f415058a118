// How many ranks there are, and where each one runs.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/options.h"
#include "engine/step/peers.h"
#include "kernels/backend.h"

namespace kdtree {

struct ModelConfigs {
  std::optional<TargetConfig> target;  // A self-check may have none.
  std::optional<DraftConfig> draft;    // Only if it will be loaded.
};

absl::StatusOr<ModelConfigs> LoadConfigs(const EngineOptions& options);

// kAuto is CUDA wherever there is an NVIDIA driver, and then fails rather than
// fall back to the CPU.
bool UsesGpu(const EngineOptions& options);

// The tensor-parallel size, on machines that each have `gpus` GPUs; 0 means
// that the CPU does the work. A size that does not suit the model or the
// machines is refused with those that do. Without a model, only the machines
// count.
absl::StatusOr<int> ChooseRanks(const EngineOptions& options, int gpus);

// The same, for machines like this one.
absl::StatusOr<int> ChooseRanks(const EngineOptions& options);

// How many of the `ranks` draw on the memory of each one's device.
int RanksPerDevice(const EngineOptions& options, int ranks);

std::chrono::seconds StepTimeout(const EngineOptions& options);

// Which of its machine's visible GPUs a rank uses.
int GpuOf(const EngineOptions& options, Shard shard);

// A rank's device, not joined to any other.
absl::StatusOr<std::unique_ptr<Backend>> MakeLoneBackend(
    const EngineOptions& options, Shard shard);

// This rank's device, joined to the others'. Collective. `peers` must outlive
// the result.
absl::StatusOr<std::unique_ptr<Backend>> MakeBackend(
    const EngineOptions& options, Peers& peers);

}  // namespace kdtree
