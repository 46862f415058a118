#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/draft_merge.h"
#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kMaxMergeWarps = 8;

// Four values of a weighted sum of splits, and its weight, relative to 2^peak.
struct Blend {
  float4 sum = {};
  float peak = -0x1p127F;  // Finite, so that two empty blends add up.
  float mass = 0;

  __device__ void Add(const Blend& other) {
    const float top = fmaxf(peak, other.peak);
    const float ours = exp2f(peak - top);
    const float theirs = exp2f(other.peak - top);
    *this = {.sum = sum * ours + other.sum * theirs,
             .peak = top,
             .mass = mass * ours + other.mass * theirs};
  }
};

// A block merges one query, and its warps take turns at the splits.
__global__ void __launch_bounds__(kMaxMergeWarps* kWarpSize)
    MergeKernel(DraftAttendParams params, DraftPartials partials) {
  constexpr int kLoadsInFlight = 4;
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int warps = blockDim.x / kWarpSize;
  const int column = Lane() * 4;
  const bool padding = params.batch.rows[row].is_padding();
  AwaitPreviousKernel();

  const SplitRange range =
      padding ? SplitRange{} : partials.ranges[row / kBlockSize];
  Blend blend;
  for (int first = threadIdx.x / kWarpSize; first < range.count;
       first += kLoadsInFlight * warps) {
    Blend loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int split = first + i * warps;
      if (split >= range.count) continue;
      const int64_t query =
          (int64_t{range.first + split} * kBlockSize + row % kBlockSize) *
              params.heads +
          head;
      loaded[i] = {
          .sum = Load<float4>(partials.values + query * kHeadDim + column),
          .peak = partials.log_masses[query],
          .mass = 1};
    }
#pragma unroll
    for (const Blend& each : loaded) blend.Add(each);
  }

  Blend* blends = SharedMemory<Blend>();
  blends[threadIdx.x] = blend;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  for (int warp = 1; warp < warps; ++warp) {
    blend.Add(blends[warp * kWarpSize + threadIdx.x]);
  }
  Store(AsBf16(params.out) + (int64_t{row} * params.heads + head) * kHeadDim +
            column,
        PackFour(blend.sum * (padding ? 0 : 1 / blend.mass)));
}

}  // namespace

void MergeDraftSplits(Queue& queue, const DraftAttendParams& params,
                      const DraftPartials& partials, int usual_splits) {
  const int merge_threads =
      std::clamp(usual_splits / 4, 1, kMaxMergeWarps) * kWarpSize;
  queue.Launch(MergeKernel,
               {.blocks = dim3(params.batch.size, params.heads),
                .threads = merge_threads,
                .shared_bytes = merge_threads * sizeof(Blend)},
               params, partials);
}

}  // namespace kdtree::cuda
