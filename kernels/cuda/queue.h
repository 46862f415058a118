// A CUDA stream, and the one place where kernels are launched.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <type_traits>

namespace kdtree::cuda {

// What a block gets on sm_120. Hopper would accept more.
inline constexpr size_t kMaxSharedBytes = 99 * 1024;

struct Grid {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;  // Blocks along x; at most 8.
  // Deals one or two blocks to each multiprocessor, if that is enough. Beside
  // an earlier kernel, some would otherwise get three, and others none.
  bool spread = false;
  // Memory that L2 should evict first.
  const void* read_once = nullptr;
  size_t read_once_bytes = 0;
  // If not 0, a multiprocessor keeps shared memory for only so many blocks. The
  // rest is L1, whose size limits the loads that are under way.
  int most_resident = 0;
};

struct Gpu {
  int multiprocessors = 0;  // That this rank may fill. The same on all ranks.
  size_t shared_bytes = 0;  // Per multiprocessor.
  size_t l2_bytes = 0;
  float bytes_per_cycle = 0;  // From memory at its peak, by the cores' clock.
  int device = 0;
  // Off where ranks are threads: a kernel that starts early takes room that
  // another rank needs to finish the one before.
  bool overlap = true;
  bool read_ahead = true;  // See read_ahead.cuh.
};

class Queue {
 public:
  Queue(cudaStream_t stream, Gpu gpu) : stream_(stream), gpu_(gpu) {}

  // The kernel may start while the previous one still runs: see
  // AwaitEarlierKernels. An empty grid launches nothing.
  template <typename... Params>
  void Launch(void (*kernel)(Params...), const Grid& grid,
              std::type_identity_t<Params>... arguments) {
    void* pointers[] = {&arguments...};
    Launch(reinterpret_cast<const void*>(kernel), grid, pointers);
  }

  // CUDA keeps a current device for each thread, and a queue may change hands.
  // REQUIRES: no thread uses two GPUs.
  void MakeCurrent();

  // Keeps the first error.
  void Note(cudaError_t result) {
    if (error_ == cudaSuccess) error_ = result;
  }

  cudaError_t error() const { return error_; }
  cudaStream_t stream() const { return stream_; }
  const Gpu& gpu() const { return gpu_; }

 private:
  void Launch(const void* kernel, const Grid& grid, void** arguments);

  cudaStream_t stream_;
  Gpu gpu_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace kdtree::cuda
