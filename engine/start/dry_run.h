// Planning for GPUs that are not there.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/options.h"
#include "kernels/backend.h"

namespace kdtree {

// What the CUDA context and the links between ranks are assumed to take, before
// a plan is made.
inline constexpr size_t kGpuOverheadBytes = size_t{1280} << 20;

// Has the CUDA back end's sizes, for planning alone.
std::unique_ptr<Backend> ImagineGpu(size_t memory_bytes, int ranks);

// Reads only the configs. Returns, as lines of text, the weights' formats and
// the memory plan for --tensor-parallel-size GPUs of `gpu_gib`, or by default
// for the fewest that suffice. Fails with the reason that a start would give.
absl::StatusOr<std::string> DryRun(const EngineOptions& options,
                                   double gpu_gib);

}  // namespace kdtree
