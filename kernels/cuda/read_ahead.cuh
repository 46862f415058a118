// Keeps memory busy while a dense product waits for its input.
//
// Between two products lie short kernels and an all-reduce, which read almost
// nothing. A block that has filled its shared memory therefore goes on to ask
// L2 for the rest of its weights. It asks a little more slowly than memory
// delivers: a queue there would delay the very kernel that it is waiting for.
#pragma once

#include <algorithm>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/queue.h"

namespace kdtree::cuda {

class ReadAhead {
 public:
  ReadAhead() = default;

  // For `lines` like those of `weight`, which the blocks of `grid` share
  // evenly. Adds a barrier to their shared memory. Too few weights to form a
  // long queue need not be `paced`.
  ReadAhead(const Gpu& gpu, int lines, int first_column, const Matrix& weight,
            bool paced, Grid& grid)
      : enabled_(gpu.read_ahead),
        paced_(paced),
        line_bytes_(weight.layout().bytes),
        first_byte_(first_column * weight.layout().code_bits / 8),
        barrier_place_(static_cast<int>(grid.shared_bytes)) {
    constexpr float kShareOfMemory = 0.8F;
    grid.shared_bytes += sizeof(Barrier);
    if (first_column >= weight.cols) return;
    const int most_bytes = gpu.l2_bytes / 2 / lines / 128 * 128;
    bytes_ = std::min(line_bytes_ - first_byte_, most_bytes);
    cycles_ = bytes_ * grid.blocks.x * grid.blocks.y * grid.blocks.z /
              (kShareOfMemory * gpu.bytes_per_cycle);
  }

  // The whole block calls this first.
  __device__ __forceinline__ void Prepare() const {
    if (threadIdx.x == 0) Awoken().Init(1);
    if (!enabled_) AwaitEarlierKernels();
    __syncthreads();
  }

  // Call before each copy to shared memory. Until the previous kernel has ended
  // it waits for the copy before, except in the warp that must see that end.
  __device__ __forceinline__ void Pace() const {
    CommitCopies();
    if (paced_ && threadIdx.x >= kWarpSize && IsWaiting()) AwaitCopies<0>();
  }

  // AwaitPreviousKernel, during which the second warp asks for `count` lines,
  // each `stride` after the last.
  __device__ __forceinline__ void Await(const Matrix& weight, int line,
                                        int stride, int count) const {
    if (threadIdx.x == kWarpSize && bytes_ > 0) {
      const auto* from = reinterpret_cast<const std::byte*>(weight.data) +
                         int64_t{line} * line_bytes_ + first_byte_;
      uint32_t due = Cycles();
#pragma unroll 1
      while (count > 0 && IsWaiting()) {
        if (static_cast<int32_t>(Cycles() - due) < 0) continue;
        PrefetchToL2(from, bytes_);
        from += stride * line_bytes_;
        due += cycles_;
        --count;
      }
    }
    __syncwarp();
    AwaitPreviousKernel();
    if (threadIdx.x == 0) Awoken().Arrive(1);
  }

 private:
  __device__ __forceinline__ Barrier& Awoken() const {
    return *reinterpret_cast<Barrier*>(SharedMemory<std::byte>() +
                                       barrier_place_);
  }

  __device__ __forceinline__ bool IsWaiting() const {
    return enabled_ && !Awoken().IsOver(0);
  }

  bool enabled_ = false;
  bool paced_ = false;
  int line_bytes_ = 0;
  int first_byte_ = 0;
  int barrier_place_ = 0;
  int bytes_ = 0;   // Of each line, from first_byte_.
  int cycles_ = 0;  // From one of a block's lines to the next.
};

}  // namespace kdtree::cuda
