#include "kernels/cpu/fp8_cell.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace kdtree::cpu {
namespace {

// E4M3 has a sign, four bits of exponent, three of fraction, and no infinity.
constexpr int kSign = 0x80;
constexpr int kNan = 0x7F;
constexpr int kFractionBits = 3;
constexpr int kLeastExponent = -6;
constexpr float kLargest = 448;

uint8_t Encode(float value) {
  if (std::isnan(value)) return kNan;
  const float size = std::min(std::abs(value), kLargest);
  const int exponent =
      std::max((std::bit_cast<int32_t>(size) >> 23) - 127, kLeastExponent);
  // Adding a number whose last bit is worth one step leaves the count of steps.
  const int32_t anchor = (exponent + 127 + 23 - kFractionBits) << 23;
  const int steps =
      std::bit_cast<int32_t>(size + std::bit_cast<float>(anchor)) - anchor;
  return (std::signbit(value) ? kSign : 0) |
         (((exponent - kLeastExponent) << kFractionBits) + steps);
}

std::array<float, 256> ValuesOfCodes() {
  std::array<float, 256> values = {};
  for (int code = 0; code < kSign; ++code) {
    const int octave = std::max((code >> kFractionBits) - 1, 0);
    const auto steps = static_cast<float>(code - (octave << kFractionBits));
    values[code] =
        code == kNan
            ? NAN
            : std::ldexp(steps, kLeastExponent + octave - kFractionBits);
    values[kSign | code] = -values[code];
  }
  return values;
}

// Returns the scale.
float EncodePart(const float* values, int count, uint8_t* codes) {
  float largest = 0;
  for (int i = 0; i < count; ++i)
    largest = std::max(largest, std::abs(values[i]));
  const float scale = Fp8ScaleFor(largest);
  for (int i = 0; i < count; ++i) codes[i] = Encode(values[i] / scale);
  return scale;
}

}  // namespace

Fp8Cell EncodeCell(const float* values) {
  Fp8Cell cell = {};
  cell.latent_scale = EncodePart(values, kLatentDim, cell.codes);
  cell.rope_scale =
      EncodePart(values + kLatentDim, kRopeDim, cell.codes + kLatentDim);
  return cell;
}

void DecodeCell(const Fp8Cell& cell, float* values) {
  static const std::array<float, 256> kValues = ValuesOfCodes();
  for (int i = 0; i < kMlaCellDim; ++i) {
    values[i] = kValues[cell.codes[i]] *
                (i < kLatentDim ? cell.latent_scale : cell.rope_scale);
  }
}

}  // namespace kdtree::cpu
