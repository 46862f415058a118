// Chooses the dense kernel for a batch of up to kSameBitsRows rows.
#pragma once

#include <type_traits>

#include "kernels/cuda/linear_narrow.cuh"
#include "kernels/cuda/linear_wide.cuh"

namespace kdtree::cuda {

// Calls `launch(kernel, tiling)`, where the type of `kernel` has the block's
// code, as Run, and its size.
template <typename Lines, typename Launch>
void WithLinearKernel(const LinearJob& job, const Gpu& gpu, Launch launch) {
  const LinearTiling sliced = Slice(job, gpu);
  const int features = job.first.weight.rows + job.second.weight.rows;
  // A matrix this small would leave multiprocessors idle, unless its blocks are
  // given fewer features.
  const bool small =
      CeilDiv(features, 64) * sliced.slices <= gpu.multiprocessors;
  const auto use = [&](auto kernel) {
    LinearTiling tiling = kernel.Tile(job, sliced);
    tiling.ahead = ReadAhead(
        gpu, features, kernel.kStepsAhead * tiling.slices * kStepColumns,
        job.first.weight, /*paced=*/!small && tiling.steps > 3, tiling.grid);
    if (tiling.grid.blocks.z == 1) {
      const Matrix& larger = 2 * job.first.weight.rows < features
                                 ? job.second.weight
                                 : job.first.weight;
      tiling.grid.read_once = larger.data;
      tiling.grid.read_once_bytes = larger.bytes();
    }
    tiling.grid.spread = true;
    launch(kernel, tiling);
  };
  const auto use_narrow = [&]<int kRows>() {
    if (small) return use(NarrowLinear<Lines, 8, kRows>{});
    // Other formats' steps are so small that the ring holds them.
    if constexpr (std::is_same_v<Lines, Bf16Lines>) {
      if constexpr (kRows == 2) {
        const NarrowLinear<Lines, 16, kRows, /*kHeld=*/10> many;
        if (job.follows_all_reduce && many.Suits(job, sliced, gpu))
          return use(many);
      }
      const NarrowLinear<Lines, 16, kRows, /*kHeld=*/3> few;
      if (few.Suits(job, sliced, gpu)) return use(few);
    }
    use(NarrowLinear<Lines, 16, kRows>{});
  };
  if (job.rows <= 2) return use_narrow.template operator()<2>();
  if (job.rows <= 8) return use_narrow.template operator()<8>();
  const int rows = job.rows > 128 ? CeilDiv(job.rows, 2) : job.rows;
  if (rows <= 16) return use(WideLinear<Lines, 16>{});
  if (rows <= 32) return use(WideLinear<Lines, 32>{});
  if (rows <= 64) return use(WideLinear<Lines, 64>{});
  use(WideLinear<Lines, 128>{});
}

template <typename Linear>
__global__ void __maxnreg__(Linear::kRegisters)
    LinearKernel(const __grid_constant__ LinearJob job,
                 const __grid_constant__ LinearTiling tiling) {
  Linear::Run(job, tiling, blockIdx.y);
}

template <typename Lines>
void LaunchLinear(Queue& queue, const LinearJob& job) {
  WithLinearKernel<Lines>(
      job, queue.gpu(),
      [&]<typename Linear>(Linear, const LinearTiling& tiling) {
        queue.Launch(LinearKernel<Linear>, tiling.grid, job, tiling);
      });
}

// LaunchLinear for FP8 and NVFP4.
void QuantizedLinear(Queue& queue, const LinearJob& job);

// The same weights as those kernels multiply by, in BF16 at `out`.
Matrix DecodeMatrix(Queue& queue, const Matrix& weight, Bf16* out);

}  // namespace kdtree::cuda
