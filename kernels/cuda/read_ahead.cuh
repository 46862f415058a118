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

struct ReadAhead {
  int line_bytes = 0;
  int first_byte = 0;
  int bytes = 0;       // Of each line, from first_byte.
  int cycles = 0;      // From one of a block's lines to the next.
  int flag_place = 0;  // In shared memory.

  // For `lines` like those of `weight`, which the blocks of `grid` share
  // evenly. Adds the flag to their shared memory.
  static ReadAhead Plan(const Gpu& gpu, int lines, int first_column,
                        const Matrix& weight, Grid& grid) {
    constexpr float kShareOfMemory = 0.8F;
    const int most_bytes = gpu.l2_bytes / 2 / lines / 128 * 128;
    const RowLayout layout = weight.layout();
    ReadAhead plan = {.line_bytes = layout.bytes,
                      .first_byte = first_column * layout.code_bits / 8,
                      .flag_place = static_cast<int>(grid.shared_bytes)};
    grid.shared_bytes += sizeof(int);
    if (!gpu.overlap) return plan;
    plan.bytes = first_column < weight.cols
                     ? std::min(layout.bytes - plan.first_byte, most_bytes)
                     : 0;
    plan.cycles = plan.bytes * grid.blocks.x * grid.blocks.y * grid.blocks.z /
                  (kShareOfMemory * gpu.bytes_per_cycle);
    return plan;
  }

  // The whole block calls this first.
  __device__ __forceinline__ void Prepare() const {
    if (threadIdx.x == 0) Awoken() = 0;
    __syncthreads();
  }

  // Call before each copy to shared memory. Until the previous kernel has ended
  // it waits for the one before, except in the warp that must see that end.
  __device__ __forceinline__ void Pace() const {
    CommitCopies();
    if (threadIdx.x >= kWarpSize && Awoken() == 0) AwaitCopies<0>();
  }

  // AwaitPreviousKernel, during which the second warp asks for `count` lines,
  // each `stride` after the last.
  __device__ __forceinline__ void Await(const Matrix& weight, int line,
                                        int stride, int count) const {
    if (WarpIndex() == 1 && bytes > 0) {
      const auto* from = reinterpret_cast<const std::byte*>(weight.data) +
                         int64_t{line} * line_bytes + first_byte;
      uint32_t due = Cycles();
#pragma unroll 1
      while (count > 0 && Awoken() == 0) {
        if (static_cast<int32_t>(Cycles() - due) < 0) continue;
        if (threadIdx.x % kWarpSize == 0) PrefetchToL2(from, bytes);
        from += stride * line_bytes;
        due += cycles;
        --count;
      }
      __syncwarp();
    }
    AwaitPreviousKernel();
    if (threadIdx.x == 0) Awoken() = 1;
  }

 private:
  __device__ __forceinline__ volatile int& Awoken() const {
    return *reinterpret_cast<int*>(SharedMemory<std::byte>() + flag_place);
  }
};

}  // namespace kdtree::cuda
