// What both forms of attention do to a query.
#pragma once

#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"

namespace kdtree::cuda {

// The factor that a row of `in.queries` still lacks. A whole warp calls this.
__device__ inline float QueryInverseRms(const MlaWeights& weights,
                                        const MlaProjections& in, int row) {
  constexpr int kAtOnce = 3;
  if (weights.query_norm == nullptr) return 1;
  const int rank = weights.query_rank();
  const int count = rank >> 2;
  const float* parts = in.squares + row * count;
  float4 sums = {};
#pragma unroll 1
  for (int first = Lane() * 4; first < count; first += kAtOnce * 128) {
    float4 loaded[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * 128 < count)
        loaded[i] = Load<float4>(parts + first + i * 128);
    }
#pragma unroll
    for (const float4& values : loaded) sums = sums + values;
  }
  const float squares = sums.x + sums.y + (sums.z + sums.w);
  return InverseRms(WarpSum(squares), rank, kLatentNormEpsilon);
}

}  // namespace kdtree::cuda
