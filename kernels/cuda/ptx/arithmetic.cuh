// Inline PTX for the tensor cores, and for values packed into words.
#pragma once

#include <cstdint>

namespace kdtree::cuda {

// c[16x8] += a[16x16] b[16x8]. With g = lane / 4 and k = 2 * (lane % 4), each
// word holds the pair at k and k + 1:
//   a = {(g, k), (g + 8, k), (g, k + 8), (g + 8, k + 8)}   as (row, column)
//   b0, b1 = rows k and k + 8 of column g
//   c = {(g, k), (g, k + 1), (g + 8, k), (g + 8, k + 1)}
__device__ __forceinline__ void Mma(float4& c, uint4 a, uint32_t b0,
                                    uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same with FP16 operands.
__device__ __forceinline__ void MmaHalves(float4& c, uint4 a, uint32_t b0,
                                          uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Two FP16 values, the first in the low half. Too large ones saturate.
__device__ __forceinline__ uint32_t PackHalves(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(second), "f"(first));
  return pair;
}

// Four E4M3 codes, the first in the low byte. Too large values saturate.
__device__ __forceinline__ uint32_t PackCodes(float4 values) {
  uint32_t codes;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(codes)
      : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
  return codes;
}

// Four E4M3 codes as two pairs of FP16, which is exact.
__device__ __forceinline__ uint2 CodesToHalves(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high;\n mov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\n cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

// 2^x in one instruction, exact for an integer. Results below 2^-126 are zero.
__device__ __forceinline__ float QuickExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// (value & mask) | bits, in one instruction.
__device__ __forceinline__ uint32_t MaskAndSet(uint32_t value, uint32_t mask,
                                               uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;"
      : "=r"(result)
      : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The bytes 2i and 2i + 1 of a word, each sign-extended to half of one.
__device__ __forceinline__ uint32_t SignExtendBytes(uint32_t word, int i) {
  uint32_t halves;
  asm("prmt.b32 %0, %1, 0, %2;"
      : "=r"(halves)
      : "r"(word), "r"(i == 0 ? 0x9180 : 0xB3A2));
  return halves;
}

// A word holds two BF16 values, the first in its low half.
__device__ __forceinline__ uint32_t PackPair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// a * b + c, rounded once. Subnormal values count.
__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b,
                                                     uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// The first or the second value of a pair, twice. As an operand of the
// arithmetic above, this costs no instruction.
__device__ __forceinline__ uint32_t Twice(uint32_t pair, bool second) {
  uint16_t values[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(values[0]), "=h"(values[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(values[second ? 1 : 0]));
  return pair;
}

}  // namespace kdtree::cuda
