// Arithmetic that several kernels share.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/arithmetic.cuh"
#include "kernels/cuda/ptx/memory.cuh"
#include "kernels/cuda/ptx/order.cuh"
#include "kernels/cuda/real.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;
inline constexpr int kPieceValues = sizeof(uint4) / sizeof(Bf16);
inline constexpr float kPi = 3.14159265358979F;
inline constexpr float kLog2E = 1.4426950408889634F;

// Moves sizeof(T) aligned bytes in one access.
template <typename T>
__device__ __forceinline__ T Load(const void* from) {
  return *static_cast<const T*>(from);
}

template <typename T>
__device__ __forceinline__ void Store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

__device__ __forceinline__ uint32_t WordOf(uint4 words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

__device__ __forceinline__ Bf16 Narrow(float value) {
  return {static_cast<uint16_t>(PackPair(value, 0))};
}

__device__ __forceinline__ float2 UnpackPair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

__device__ __forceinline__ float4 UnpackFour(uint2 pairs) {
  const float2 low = UnpackPair(pairs.x);
  const float2 high = UnpackPair(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ uint2 PackFour(float4 values) {
  return {PackPair(values.x, values.y), PackPair(values.z, values.w)};
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ __forceinline__ float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// Explicit, so that no instance of it is contracted differently.
__device__ __forceinline__ float SumOfSquares(float4 a) {
  return fmaf(a.x, a.x, fmaf(a.y, a.y, fmaf(a.z, a.z, a.w * a.w)));
}

// Mma over 32 columns, of which lane 4g + t has the eight from 8t: of a's rows
// g and g + 8, and of b's column g. Mma does not care which column is called
// which, so each operand can be one 16-byte load.
__device__ __forceinline__ void MmaAcross(float4& c, uint4 a, uint4 later_a,
                                          uint4 b) {
  Mma(c, {a.x, later_a.x, a.y, later_a.y}, b.x, b.y);
  Mma(c, {a.z, later_a.z, a.w, later_a.w}, b.z, b.w);
}

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// Warp-uniform in the compiler's eyes too, which keeps branches on it cheap.
__device__ __forceinline__ int WarpIndex() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
}

// Every lane gets the same bits.
__device__ __forceinline__ float WarpSum(float value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// An unsigned integer that sorts as `value` does, and its inverse.
__device__ __forceinline__ uint32_t SortKey(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float FromSortKey(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key);
}

__device__ __forceinline__ float WarpMax(float value) {
  return FromSortKey(__reduce_max_sync(kAllLanes, SortKey(value)));
}

__device__ __forceinline__ float InverseRms(float sum_of_squares, int count,
                                            float epsilon) {
  return rsqrtf(sum_of_squares / static_cast<float>(count) + epsilon);
}

__device__ __forceinline__ float Swiglu(float gate, float up) {
  return __fdividef(gate, 1 + __expf(-gate)) * up;
}

// Turns `value` by position * turns / 2^64 of a circle.
__device__ __forceinline__ float2 Rotate(float2 value, int position,
                                         uint64_t turns, float amplitude) {
  const auto phase = static_cast<int32_t>(turns * position >> 32);
  float sine;
  float cosine;
  __sincosf(static_cast<float>(phase) * (0x1p-31F * kPi), &sine, &cosine);
  return {amplitude * (value.x * cosine - value.y * sine),
          amplitude * (value.x * sine + value.y * cosine)};
}

}  // namespace kdtree::cuda
