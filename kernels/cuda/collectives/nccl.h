#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/collectives/choice.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/collectives/meeting.h"
#include "kernels/cuda/queue.h"

namespace kdtree::cuda {

// Collectives by NCCL, connected and warm. Up to kSameBitsRows rows are summed
// in FP32, and more in BF16. Collective. `queue` is the back end's.
absl::StatusOr<std::unique_ptr<GpuCollective>> ConnectNccl(
    Backend& backend, Queue& queue, Meeting& meeting,
    const CudaOptions& options, PeerMemory peer_memory);

// Its version, and the variables that decide its speed over PCIe.
std::string DescribeNccl();

}  // namespace kdtree::cuda
