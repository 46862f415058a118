// How INT4 experts lie in memory, and how they become tensor-core operands.
#pragma once

#include <cstdint>

#include "kernels/cuda/panels.cuh"
#include "kernels/cuda/small_floats.cuh"

namespace kdtree::cuda {

struct Int4Panel {
  // A word for each of the lane's features. Columns 2i and 2i + 1 are at bits
  // 4i and 16 + 4i, where one mask extracts both.
  uint4 codes[4][kWarpSize];
  // For g = lane / 4, the BF16 scales of its four features.
  uint2 scales[kWarpSize / 4][4];
};

// The low byte of a BF16 counts in units of 2^-133, so a code need only be
// masked where it lies. These are the columns 2i and 2i + 1 of a word.
__device__ __forceinline__ uint32_t Int4Pair(uint32_t word, int i) {
  return word >> i / 2 * 8 & (i % 2 == 0 ? 0x000F000F : 0x00F000F0);
}

// The pair of factors that brings Int4Pair(word, i) to its codes times 2^-33.
__device__ constexpr uint32_t Int4Factor(int i) {
  return i % 2 == 0 ? kPairOfPowers<100> : kPairOfPowers<96>;
}

// The weights themselves, rounded to BF16: for when each is used many times.
// One multiply-add gives (code - 8) * scale / kUnit.
struct Int4Decoder {
  static constexpr Format kFormat = Format::kInt4;
  using Panel = Int4Panel;

  // A lane's share of one scale group of a panel.
  struct Packed {
    uint4 codes;
    uint2 scales;
  };

  // What sums must be multiplied by.
  static constexpr float kUnit = 0x1p33F;

  template <typename LoadCodes>
  __device__ __forceinline__ static Packed Fetch(const Panel& panel, int group,
                                                 LoadCodes load) {
    const int lane = Lane();
    return {load(&panel.codes[group][lane]), panel.scales[lane / 4][group]};
  }

  // REQUIRES: the scales are below 2^28.
  __device__ __forceinline__ static GroupOperands Decode(const Packed& packed) {
    return Arrange([&](int feature, int i) {
      const uint32_t word = WordOf(packed.codes, feature);
      constexpr uint32_t kForOffset = 0xB080B080;  // -8 * 2^-33.
      const auto scale_times = [&](uint32_t factor) {
        const uint32_t two = feature < 2 ? packed.scales.x : packed.scales.y;
        return Twice(MultiplyPairs(two, factor), feature % 2 == 1);
      };
      return MultiplyAddPairs(Int4Pair(word, i), scale_times(Int4Factor(i)),
                              scale_times(kForOffset));
    });
  }

  __device__ static void Pack(const LaneRows& from, Panel& panel, int group) {
    const int lane = Lane();
    panel.codes[group][lane] = EachFeature([&](int feature) {
      const uint32_t codes = from.Codes(feature, 0);
      uint32_t paired = 0;
      for (int column = 0; column < 8; ++column) {
        paired |= (codes >> 4 * column & 15)
                  << (column / 2 * 4 + column % 2 * 16);
      }
      return paired;
    });
    if (lane % 4 != 0) return;
    const uint4 scales = EachFeature(
        [&](int feature) -> uint32_t { return from.Scale<uint16_t>(feature); });
    panel.scales[lane / 4][group] = {scales.x | scales.y << 16,
                                     scales.z | scales.w << 16};
  }
};

// For when each weight is used once, and decoding would be the whole cost. The
// inputs take the factors, and the offset of 8 and the scale are applied to a
// group's sum. No weight is rounded, and the unit is Int4Decoder's.
struct Undecoded {
  __device__ __forceinline__ static GroupOperands Codes(uint4 codes) {
    return Arrange([&](int feature, int i) {
      return Int4Pair(WordOf(codes, feature), i);
    });
  }

  // The code for zero, negated, in every place of an operand.
  __device__ __forceinline__ static uint4 Offset() {
    return {0x80088008, 0x80088008, 0x80808080, 0x80808080};
  }

  // REQUIRES: the inputs are below 2^28.
  __device__ __forceinline__ static uint4 Inputs(uint4 x) {
    return {
        MultiplyPairs(x.x, Int4Factor(0)), MultiplyPairs(x.y, Int4Factor(1)),
        MultiplyPairs(x.z, Int4Factor(2)), MultiplyPairs(x.w, Int4Factor(3))};
  }
};

}  // namespace kdtree::cuda
