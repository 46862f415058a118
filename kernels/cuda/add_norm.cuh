// The residual add and the norm, for every kernel that ends a sum with them.
//
// A thread holds eight columns. A block takes a row, or a cluster does while
// there are multiprocessors to spare. The bits are equal.
#pragma once

#include <algorithm>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/queue.h"

namespace kdtree::cuda {

inline constexpr int kSpanColumns = kWarpSize * 8;  // Of a warp.
inline constexpr int kRowThreads = kWarpSize * kWarpSize;
inline constexpr int kManyTerms = 9;  // Eight routed experts and a shared one.

struct Octet {
  float4 low = {};
  float4 high = {};

  __device__ __forceinline__ static Octet Unpack(uint4 pairs) {
    return {UnpackFour({pairs.x, pairs.y}), UnpackFour({pairs.z, pairs.w})};
  }

  __device__ __forceinline__ uint4 Pack() const {
    return {PackPair(low.x, low.y), PackPair(low.z, low.w),
            PackPair(high.x, high.y), PackPair(high.z, high.w)};
  }

  __device__ __forceinline__ void Add(const Octet& other) {
    *this = {low + other.low, high + other.high};
  }
};

// What the warps of a row tell one another.
struct NormShared {
  float squares[kWarpSize];  // By span.
  Barrier arrived;
};

// At most `most_blocks`, or else one for each row.
inline Grid RowGrid(int rows, int width, int most_blocks) {
  const int spans = CeilDiv(width, kSpanColumns);
  const int warps = CeilDiv(
      spans, std::clamp(most_blocks / std::max(rows, 1), 1, CeilDiv(spans, 4)));
  const int blocks = CeilDiv(spans, warps);
  return {.blocks = dim3(rows * blocks),
          .threads = warps * kWarpSize,
          .shared_bytes = sizeof(NormShared),
          .cluster = blocks};
}

// Where a thread's columns are. Threads beyond the row shadow its last one, and
// add nothing.
struct Place {
  __device__ __forceinline__ explicit Place(int width)
      : blocks(CeilDiv<int>(width, blockDim.x * 8)), row(blockIdx.x / blocks) {
    const int thread = (blockIdx.x - row * blocks) * blockDim.x + threadIdx.x;
    span = thread / kWarpSize;
    inside = thread * 8 < width;
    column = min(thread * 8, width - 8);
  }

  __device__ __forceinline__ int64_t Offset(int row_stride) const {
    return int64_t{row} * row_stride + column;
  }

  int blocks;
  int row;
  int span;
  int column;
  bool inside;
};

// Adds `count` terms in order. It is a multiple of kAtOnce, which are loaded
// together.
template <int kAtOnce>
__device__ __forceinline__ Octet SumTerms(const Bf16* terms, int stride,
                                          int count) {
  Octet sums;
#pragma unroll 1
  do {
    uint4 loaded[kAtOnce];
    for (uint4& term : loaded) {
      term = Load<uint4>(terms);
      terms += stride;
    }
    for (const uint4& term : loaded) sums.Add(Octet::Unpack(term));
    count -= kAtOnce;
  } while (count > 0);
  return sums;
}

// The whole body of a kernel. Waits for the previous one, then adds what
// `sum()` returns to the residual.
template <typename Sum>
__device__ __forceinline__ void AddAndNormalize(const AddNormParams& p,
                                                const Place& place, Sum sum) {
  StartNextKernel();
  NormShared& shared = *PinnedSharedMemory<NormShared>();
  const int lane = Lane();
  const int spans = CeilDiv(p.width, kSpanColumns);
  if (place.blocks > 1) {
    if (threadIdx.x == 0) {
      shared.arrived.Init(1);
      shared.arrived.ArriveExpecting(spans * sizeof(float));
    }
    PublishSharedToCluster();
  }

  const Octet gains = Octet::Unpack(Load<uint4>(p.norm.weight + place.column));
  const float per_column = __fdividef(1, p.width);
  Bf16* tap = nullptr;
  if (const int tapped = place.column - p.tap.column;
      p.tap.out != nullptr && tapped >= 0 && tapped < p.tap.columns) {
    tap = AsBf16(p.tap.out) + int64_t{place.row} * p.tap.out_width +
          p.tap.out_column + tapped;
  }
  float* residual = Pinned(p.residual + place.Offset(p.width));
  Bf16* out = Pinned(AsBf16(p.out) + place.Offset(p.width));
  AwaitPreviousKernel();

  Octet values;
  if (!p.first && place.inside)
    values = {Load<float4>(residual), Load<float4>(residual + 4)};
  values.Add(sum());
  const float span = WarpSum(
      place.inside ? SumOfSquares(values.low) + SumOfSquares(values.high) : 0);
  if (place.blocks > 1) {
    if (lane < place.blocks && place.span < spans)
      shared.arrived.Send(lane, &shared.squares[place.span], span);
    shared.arrived.Await(0);
  } else {
    shared.squares[place.span] = span;
    __syncthreads();
  }
  const float total = WarpSum(lane < spans ? shared.squares[lane] : 0);
  const float inverse_rms = rsqrtf(fmaf(total, per_column, p.norm.epsilon));
  if (!place.inside) return;
  Store(out, Octet{values.low * inverse_rms * gains.low,
                   values.high * inverse_rms * gains.high}
                 .Pack());
  Store(residual, values.low);
  Store(residual + 4, values.high);
  if (tap != nullptr) Store(tap, values.Pack());
}

}  // namespace kdtree::cuda
