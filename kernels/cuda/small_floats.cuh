// E4M3 and E2M1 codes as pairs of BF16 values.
//
// A code's exponent and mantissa are moved to the low end of a BF16's exponent
// and the high end of its mantissa. That gives its value, subnormal or not,
// times a power of two which the scale makes up for.
#pragma once

#include <cstdint>

#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {

inline constexpr uint32_t kE2m1Bits = 0x81C081C0;

// The codes 2i and 2i + 1 of a word, times 2^-120.
__device__ __forceinline__ uint32_t E4m3Pair(uint32_t codes, int i) {
  return SignExtendBytes(codes, i) << 4 & 0x87F087F0;
}

// The codes 2i and 2i + 1 of a word, times 2^-126.
__device__ __forceinline__ uint32_t E2m1Pair(uint32_t codes, int i) {
  const uint32_t apart = (codes >> 8 * i & 0xFF) * 0x1001 & 0x000F000F;
  return apart * 0x1040 & kE2m1Bits;
}

// 2^kPower, twice.
template <int kPower>
inline constexpr uint32_t kPairOfPowers = (127 + kPower) * 0x00800080U;

// Two FP32 scales, each as the sum of two BF16 values, so that a weight is
// rounded once and its scale not at all.
struct alignas(8) SplitScales {
  // REQUIRES: both are below 256.
  __device__ __forceinline__ static SplitScales Of(float first, float second) {
    const float2 scales = {first * 0x1p120F, second * 0x1p120F};
    const uint32_t high = PackPair(scales.x, scales.y);
    const float2 rounded = UnpackPair(high);
    return {high, PackPair(scales.x - rounded.x, scales.y - rounded.y)};
  }

  // `pair` is two values times 2^-120.
  __device__ __forceinline__ uint32_t Apply(uint32_t pair, bool second) const {
    return MultiplyAddPairs(pair, Twice(high, second),
                            MultiplyPairs(pair, Twice(low, second)));
  }

  uint32_t high;
  uint32_t low;
};

}  // namespace kdtree::cuda
