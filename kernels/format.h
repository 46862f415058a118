// How a matrix's weights are encoded.
#pragma once

#include <cstdint>

#include "kernels/types.h"

namespace kdtree {

enum class Format : uint8_t {
  kBf16,
  kFp8,    // E4M3 codes, times an FP32 scale.
  kNvfp4,  // E2M1 codes, times an E4M3 scale, times an FP32 gain.
  kInt4,   // Codes less 8, times a BF16 scale.
};

inline constexpr int kFp8Block = 128;  // Rows and columns that share a scale.
inline constexpr int kNvfp4Group = 16;

constexpr const char* FormatName(Format format) {
  constexpr const char* kNames[] = {"BF16", "FP8", "NVFP4", "INT4"};
  return kNames[static_cast<int>(format)];
}

// A row holds all that decoding it takes: its codes as checkpoints store them,
// the low nibble first, then its scales, then its gain. So rows can be stacked
// and interleaved, whatever tensors they came from.
struct RowLayout {
  KDTREE_PORTABLE constexpr RowLayout(Format format, int cols)
      : code_bits(format == Format::kBf16  ? 16
                  : format == Format::kFp8 ? 8
                                           : 4),
        scales(cols * code_bits / 8) {
    if (format == Format::kFp8) {
      // Ranks that hold less than whole blocks may start in the middle of one.
      group = cols % kFp8Block == 0 ? kFp8Block : 32;
      scale_bytes = sizeof(float);
    } else if (format == Format::kNvfp4) {
      group = kNvfp4Group;
      scale_bytes = 1;
    } else if (format == Format::kInt4) {
      scale_bytes = sizeof(Bf16);
    }
    gain = RoundUp(scales + cols / group * scale_bytes, 4);
    bytes = RoundUp(gain + (format == Format::kNvfp4 ? 4 : 0), 16);
  }

  int code_bits;
  int group = kInt4Group;  // Columns that share a scale.
  int scale_bytes = 0;

  // Offsets, in bytes.
  int scales;
  int gain = 0;
  int bytes = 0;
};

}  // namespace kdtree
