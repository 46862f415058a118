// What all formats of routed experts share: the order of their panels, and how
// a warp shares one out.
//
// The lanes 4g to 4g + 3 hold the features 4g to 4g + 3, and lane 4g + t holds
// the columns 8t to 8t + 7 of each group of 32. Mma does not care which column
// is called which, as long as both operands agree, so the matching inputs are
// one 16-byte load.
#pragma once

#include <cstdint>

#include "kernels/cuda/expert_shape.h"
#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {

inline constexpr int kGroupColumns = 32;

// Panels that are fetched, and multiplied, together. Kimi's hidden size is 14
// times a power of two.
inline constexpr int kStagePanels = 14;

// Up takes a row of x to a term's activations, weight * silu(gate) * up. Down
// takes those to the term.
enum class Half { kUp, kDown };

// Up lies strip after strip. Down's strips are mostly too short to fill a
// stage, and then it lies in bands of kStagePanels strips, with the panels of
// the same columns together. Four-bit formats are always banded, which the
// compiler then knows: no model gives them long strips.
__host__ __device__ constexpr bool IsBanded(Format format, int down_depth) {
  return format == Format::kInt4 || format == Format::kNvfp4 ||
         down_depth < kStagePanels;
}

template <Format kFormat, Half kHalf>
__device__ __forceinline__ int PanelIndex(int strip, int panel, int strips,
                                          int depth) {
  if (kHalf == Half::kUp || !IsBanded(kFormat, depth))
    return strip * depth + panel;
  const int band = strip / kStagePanels * kStagePanels;
  return band * depth + panel * min(kStagePanels, strips - band) + strip - band;
}

// One group of a strip, as Mma operands: for the lane's first two features and
// its other two, each for the first and the second half of its inputs.
struct GroupOperands {
  uint4 low[2];
  uint4 high[2];
};

// Arranges `pair(feature, i)`, the BF16 values of one of the lane's features in
// its columns 2i and 2i + 1.
template <typename Pair>
__device__ __forceinline__ GroupOperands Arrange(Pair pair) {
  const auto operand = [&](int feature, int i) {
    return uint4{pair(feature, i), pair(feature + 1, i), pair(feature, i + 1),
                 pair(feature + 1, i + 1)};
  };
  return {{operand(0, 0), operand(0, 2)}, {operand(2, 0), operand(2, 2)}};
}

template <typename Word>
__device__ __forceinline__ uint4 EachFeature(Word word) {
  return {word(0), word(1), word(2), word(3)};
}

// A lane's share of one group, in the rows from which a panel is packed. All is
// zero past the last column.
struct LaneRows {
  __device__ uint32_t Codes(int feature, int word) const {
    return Read<uint32_t>(feature,
                          column * matrix.layout().code_bits / 8 + word * 4);
  }

  template <typename T>
  __device__ T Scale(int feature) const {
    const RowLayout layout = matrix.layout();
    return Read<T>(feature, layout.scales + column / layout.group * sizeof(T));
  }

  template <typename T>
  __device__ T Read(int feature, int offset) const {
    if (column >= matrix.cols) return 0;
    return Load<T>(matrix.row(first_row + feature) + offset);
  }

  Matrix matrix;
  int64_t first_row = 0;
  int column = 0;
};

}  // namespace kdtree::cuda
