// How INT4 experts lie in memory, and how they become tensor-core operands.
//
// A matrix is cut into strips of 32 features, and those into panels of 128
// columns. Within a panel, the lanes 4g to 4g + 3 of a warp hold
// the features 4g to 4g + 3, and lane 4g + t holds the columns 8t to 8t + 7 of
// each scale group. Mma does not care which column is called which, as long as
// both operands agree, so the matching inputs are one 16-byte load.
#pragma once

#include <cstdint>

#include "kernels/cuda/expert_shape.h"
#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {

inline constexpr int kPanelColumns = 128;
inline constexpr int kPanelGroups = kPanelColumns / kInt4Group;

// Panels that are fetched, and multiplied, together. Kimi's hidden size is 14
// times a power of two.
inline constexpr int kStagePanels = 14;

struct Int4Panel {
  // A word for each of the lane's features. Columns 2i and 2i + 1 are at bits
  // 4i and 16 + 4i, where one mask extracts both.
  uint4 codes[kPanelGroups][kWarpSize];
  // For g = lane / 4, the BF16 scales of its four features.
  uint2 scales[kWarpSize / 4][kPanelGroups];
};

// Up takes a row of x to a term's activations, weight * silu(gate) * up. Down
// takes those to the term.
enum class Half { kUp, kDown };

// Up lies strip after strip. Down, whose strips are short, lies in bands of
// kStagePanels strips, with the panels of the same columns together.
template <Half kHalf>
__device__ __forceinline__ int PanelIndex(int strip, int panel, int strips,
                                          int depth) {
  if (kHalf == Half::kUp) return strip * depth + panel;
  const int band = strip / kStagePanels * kStagePanels;
  return band * depth + panel * min(kStagePanels, strips - band) + strip - band;
}

// One scale group of a strip, as Mma operands: for the lane's first two
// features and its other two, each for the first and the second half of its
// inputs.
struct GroupOperands {
  uint4 low[2];
  uint4 high[2];
};

// Arranges `pair(word, i, feature)`, the BF16 values for the columns 2i and
// 2i + 1 of a word of codes.
template <typename Pair>
__device__ __forceinline__ GroupOperands Arrange(uint4 codes, Pair pair) {
  const auto operand = [&](uint32_t even, uint32_t odd, int feature, int i) {
    return uint4{pair(even, i, feature), pair(odd, i, feature + 1),
                 pair(even, i + 1, feature), pair(odd, i + 1, feature + 1)};
  };
  return {{operand(codes.x, codes.y, 0, 0), operand(codes.x, codes.y, 0, 2)},
          {operand(codes.z, codes.w, 2, 0), operand(codes.z, codes.w, 2, 2)}};
}

// The weights themselves, rounded to BF16: for when each is used many times.
// The low byte of a BF16 counts in units of 2^-133, so a code is masked where
// it lies, and one multiply-add gives (code - 8) * scale / kUnit.
struct Int4Decoder {
  using Panel = Int4Panel;

  // A lane's share of one scale group of a panel.
  struct Packed {
    uint4 codes;
    uint2 scales;
  };

  // What sums must be multiplied by.
  static constexpr float kUnit = 0x1p33F;

  __device__ __forceinline__ static Packed Fetch(const Panel& panel,
                                                 int group) {
    const int lane = threadIdx.x % kWarpSize;
    return {LoadWeights(&panel.codes[group][lane]),
            panel.scales[lane / 4][group]};
  }

  // REQUIRES: the scales are below 2^28.
  __device__ __forceinline__ static GroupOperands Decode(const Packed& packed) {
    return Arrange(packed.codes, [&](uint32_t word, int i, int feature) {
      constexpr uint32_t kForLowNibbles = 0x71807180;   // 2^100.
      constexpr uint32_t kForHighNibbles = 0x6F806F80;  // 2^96.
      constexpr uint32_t kForOffset = 0xB080B080;       // -8 * 2^-33.
      const auto scale_times = [&](uint32_t factor) {
        const uint32_t two = feature < 2 ? packed.scales.x : packed.scales.y;
        return Twice(MultiplyPairs(two, factor), feature % 2 == 1);
      };
      return MultiplyAddPairs(
          word >> i / 2 * 8 & (i % 2 == 0 ? 0x000F000F : 0x00F000F0),
          scale_times(i % 2 == 0 ? kForLowNibbles : kForHighNibbles),
          scale_times(kForOffset));
    });
  }
};

// For when each weight is used once, and decoding would be the whole cost. The
// low byte of a BF16 counts in units of 2^-133, so a code need only be masked,
// where it lies. The inputs are enlarged to match, and the offset of 8 and the
// scale are applied to a group's sum. No weight is rounded.
struct Undecoded {
  // What sums must be multiplied by.
  static constexpr float kUnit = 0x1p33F;

  __device__ __forceinline__ static GroupOperands Codes(uint4 codes) {
    return Arrange(codes, [](uint32_t word, int i, int /*feature*/) {
      return word >> i / 2 * 8 & (i % 2 == 0 ? 0x000F000F : 0x00F000F0);
    });
  }

  // The code for zero, negated, in every place of an operand.
  __device__ __forceinline__ static uint4 Offset() {
    return {0x80088008, 0x80088008, 0x80808080, 0x80808080};
  }

  // REQUIRES: the inputs are below 2^28.
  __device__ __forceinline__ static uint4 Inputs(uint4 x) {
    constexpr uint32_t kForLowNibbles = 0x71807180;   // 2^100.
    constexpr uint32_t kForHighNibbles = 0x6F806F80;  // 2^96.
    return {MultiplyPairs(x.x, kForLowNibbles),
            MultiplyPairs(x.y, kForHighNibbles),
            MultiplyPairs(x.z, kForLowNibbles),
            MultiplyPairs(x.w, kForHighNibbles)};
  }
};

}  // namespace kdtree::cuda
