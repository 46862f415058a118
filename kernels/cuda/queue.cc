#include "kernels/cuda/queue.h"

#include <algorithm>

#include "base/check.h"
#include "kernels/types.h"

namespace kdtree::cuda {
namespace {

// Blocks are spread by asking for so much shared memory that one more does not
// fit.
size_t SharedBytesToAsk(const Grid& grid, const Gpu& gpu) {
  const auto blocks =
      static_cast<int>(grid.blocks.x * grid.blocks.y * grid.blocks.z);
  // Clusters leave a few over: an H200 holds 15 of 8 on its 132.
  const int room =
      gpu.multiprocessors - (grid.cluster > 2 ? gpu.multiprocessors / 8 : 0);
  if (!grid.spread || !gpu.overlap || blocks > 2 * room)
    return grid.shared_bytes;
  return std::max(grid.shared_bytes,
                  gpu.shared_bytes / (CeilDiv(blocks, room) + 1));
}

}  // namespace

void Queue::MakeCurrent() {
  thread_local int current = -1;
  if (current != gpu_.device) Note(cudaSetDevice(gpu_.device));
  current = gpu_.device;
}

void Queue::Launch(const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  CHECK(grid.shared_bytes <= kMaxSharedBytes);
  MakeCurrent();
  // Kernels overlap on a multiprocessor only if they agree on how much of its
  // cache is shared memory.
  Note(cudaFuncSetAttribute(kernel,
                            cudaFuncAttributePreferredSharedMemoryCarveout,
                            cudaSharedmemCarveoutMaxShared));
  Note(cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
      static_cast<int>(std::max(kMaxSharedBytes, gpu_.shared_bytes / 2))));

  cudaLaunchAttribute attributes[4] = {};
  unsigned count = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> auto& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  add(cudaLaunchAttributeProgrammaticStreamSerialization)
      .programmaticStreamSerializationAllowed = gpu_.overlap;
  if (grid.cluster > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {
        static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.most_resident > 0) {
    constexpr size_t kReservedBytes = 1024;  // By CUDA, for each block.
    const size_t bytes =
        grid.most_resident * (grid.shared_bytes + kReservedBytes);
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
        std::min<size_t>(CeilDiv(100 * bytes, gpu_.shared_bytes), 100);
  }
  // GPUs limit the size of a policy's window.
  constexpr size_t kLargestWindow = size_t{64} << 20;
  if (grid.read_once != nullptr && grid.read_once_bytes < kLargestWindow) {
    add(cudaLaunchAttributeAccessPolicyWindow).accessPolicyWindow = {
        const_cast<void*>(grid.read_once), grid.read_once_bytes, 1,
        cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  }
  const cudaLaunchConfig_t config = {
      .gridDim = grid.blocks,
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = SharedBytesToAsk(grid, gpu_),
      .stream = stream_,
      .attrs = attributes,
      .numAttrs = count};
  Note(cudaLaunchKernelExC(&config, kernel, arguments));
}

}  // namespace kdtree::cuda
