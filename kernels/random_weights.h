// Random matrices in any format, the same on every back end.
#pragma once

#include <bit>
#include <cstdint>
#include <numbers>

#include "kernels/noise.h"
#include "kernels/ops.h"

namespace kdtree {

// Fills `matrix` with weights around zero. It is a stack of matrices of
// `part_rows`, and its scales are shared as widely as in a checkpoint.
inline FillRandomParams RandomWeights(const Matrix& matrix, int part_rows,
                                      uint64_t seed, float deviation) {
  const bool plain = matrix.format == Format::kBf16;
  return {.kind = plain ? FillRandomParams::Kind::kUniform
                        : FillRandomParams::Kind::kRows,
          .out = const_cast<Bf16*>(matrix.data),
          .count = matrix.bytes() / (plain ? sizeof(Bf16) : sizeof(uint32_t)),
          .seed = seed,
          .radius = deviation * std::numbers::sqrt3_v<float>,
          .format = matrix.format,
          .cols = matrix.cols,
          .part_rows = part_rows};
}

// Word `index` of Kind::kRows.
KDTREE_PORTABLE inline uint32_t RandomRowWord(const FillRandomParams& p,
                                              size_t index) {
  // Of the codes, and of the E4M3 values below.
  constexpr float kInt4Rms = 4.637F;
  constexpr float kE2m1Rms = 2.926F;
  constexpr float kE4m3Rms = 262.5F;

  const RowLayout layout(p.format, p.cols);
  const size_t row = index / (layout.bytes / 4);
  const int offset = static_cast<int>(index % (layout.bytes / 4)) * 4;
  const uint32_t bits = RandomBits(p.seed, index);
  // Three in four are large, as in a checkpoint, and the rest of any size.
  const uint32_t e4m3 = bits | 0x00707070;
  if (offset < layout.scales) return p.format == Format::kFp8 ? e4m3 : bits;
  if (p.format == Format::kNvfp4 && offset < layout.gain) {
    return e4m3 & 0x7F7F7F7F;
  }
  // Scales have either sign. INT4's codes average -0.5, so one sign would add
  // the same bias to every row, and routing would collapse.
  if (p.format == Format::kInt4) {
    const auto scale = [&](size_t i) {
      return std::bit_cast<uint32_t>(RandomUniform(~p.seed, i) * p.radius /
                                     kInt4Rms);
    };
    return scale(2 * index) >> 16 | (scale(2 * index + 1) & 0xFFFF0000);
  }
  const bool fp8 = p.format == Format::kFp8;
  const size_t sharers = row / (fp8 ? 32 : p.part_rows) * 2 + row % 2;
  const float size = 1 + RandomUniform(~p.seed, sharers << 32 | offset) / 4;
  const float rms = fp8 ? kE4m3Rms : kE4m3Rms * kE2m1Rms;
  return std::bit_cast<uint32_t>(size * p.radius /
                                 (std::numbers::sqrt3_v<float> * rms));
}

}  // namespace kdtree
