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
  int first_column = 0;
  int bytes = 0;       // Of each line, from first_column.
  int cycles = 0;      // From one of a block's lines to the next.
  int flag_place = 0;  // In shared memory.

  // For `lines` of `columns`, which the blocks of `grid` share evenly. Adds the
  // flag to their shared memory.
  static ReadAhead Plan(const Gpu& gpu, int lines, int first_column,
                        int columns, Grid& grid) {
    constexpr float kShareOfMemory = 0.8F;
    const int most_bytes = gpu.l2_bytes / 2 / lines / 128 * 128;
    ReadAhead plan = {.first_column = first_column,
                      .flag_place = static_cast<int>(grid.shared_bytes)};
    grid.shared_bytes += sizeof(int);
    if (!gpu.overlap) return plan;
    plan.bytes =
        std::clamp<int>((columns - first_column) * sizeof(Bf16), 0, most_bytes);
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

  // AwaitPreviousKernel, during which the second warp asks for `count` lines.
  __device__ __forceinline__ void Await(const Bf16* line, int stride,
                                        int count) const {
    if (WarpIndex() == 1 && bytes > 0) {
      const auto* from =
          reinterpret_cast<const std::byte*>(line + first_column);
      uint32_t due = Cycles();
#pragma unroll 1
      while (count > 0 && Awoken() == 0) {
        if (static_cast<int32_t>(Cycles() - due) < 0) continue;
        if (threadIdx.x % kWarpSize == 0) PrefetchToL2(from, bytes);
        from += stride * sizeof(Bf16);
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
