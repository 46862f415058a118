// How a cell of either model's cache is stored in 8 bits a value.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/types.h"

namespace kdtree {

// A value is its E4M3 code times its part's scale. The latent is normalized and
// the rotated key is not, so each has its own. The scales are powers of two, so
// every value is also a BF16.
struct alignas(16) Fp8Cell {
  uint8_t codes[kMlaCellDim];
  float latent_scale;
  float rope_scale;
};

// A cell of the drafter's holds one of these for each KV head.
struct alignas(16) Fp8Head {
  // No scale is for more than this, so that a scale times 2^120 is finite.
  static constexpr float kLargest = 0x1p14F;

  uint8_t codes[2][kHeadDim];  // The key, and then the value.
  float scales[2];
};

// The scale that puts a part's largest magnitude in [128, 256), which leaves 13
// octaves of full precision below it.
KDTREE_PORTABLE inline float Fp8ScaleFor(float largest) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  const float bounded = fminf(fmaxf(largest, 0x1p-24F), 0x1p24F);
  return 0x1p-7F *
         std::bit_cast<float>(std::bit_cast<uint32_t>(bounded) & kExponentBits);
}

// The width of a pool of the latent cache.
constexpr int MlaCellWidth(KvFormat format, size_t real_size) {
  return format == KvFormat::kFp8
             ? static_cast<int>(sizeof(Fp8Cell) / real_size)
             : kMlaCellDim;
}

// What one KV head takes of the width of the drafter's pool.
KDTREE_PORTABLE constexpr int DraftHeadWidth(KvFormat format,
                                             size_t real_size) {
  return format == KvFormat::kFp8
             ? static_cast<int>(sizeof(Fp8Head) / real_size)
             : 2 * kHeadDim;
}

}  // namespace kdtree
