// How much of the GPU's memory an expert takes. This header needs no CUDA.
//
// A matrix is cut into strips of 32 features, and those into panels that hold
// 2 KB of codes, whatever the format, and their scales.
#pragma once

#include <cstddef>

#include "kernels/ops.h"

namespace kdtree::cuda {

inline constexpr int kPanelFeatures = 32;
inline constexpr int kPanelCodeBytes = 2048;

KDTREE_PORTABLE constexpr int PanelColumns(Format format) {
  return kPanelCodeBytes * 8 / kPanelFeatures / RowLayout(format, 0).code_bits;
}

KDTREE_PORTABLE constexpr int PanelBytes(Format format) {
  if (format == Format::kBf16) return kPanelCodeBytes;
  return kPanelCodeBytes + (format == Format::kFp8 ? 16 : 256);
}

// An expert is its gate and up matrix, with their rows interleaved, and then
// its down matrix. Columns past the end of a matrix have a scale of zero.
struct ExpertShape {
  int hidden = 0;
  int width = 0;
  Format format = Format::kInt4;

  KDTREE_PORTABLE int up_strips() const { return 2 * width / kPanelFeatures; }
  KDTREE_PORTABLE int up_depth() const { return hidden / PanelColumns(format); }
  KDTREE_PORTABLE int up_panels() const { return up_strips() * up_depth(); }
  KDTREE_PORTABLE int down_strips() const { return hidden / kPanelFeatures; }
  KDTREE_PORTABLE int down_depth() const {
    return CeilDiv(width, PanelColumns(format));
  }
  KDTREE_PORTABLE int panels() const {
    return up_panels() + down_strips() * down_depth();
  }
};

KDTREE_PORTABLE inline ExpertShape ShapeOf(const ExpertBank& bank) {
  return {bank.hidden, bank.width, bank.format};
}

// NVFP4's gains, two for each matrix, follow the panels of all the experts.
inline size_t ExpertBytes(const ExpertBank& bank) {
  const size_t panels = ShapeOf(bank).panels();
  return panels * PanelBytes(bank.format) +
         (bank.format == Format::kNvfp4 ? 4 * sizeof(float) : 0);
}

}  // namespace kdtree::cuda
