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
float EncodePart(const float* values, int count, uint8_t* codes,
                 float limit = INFINITY) {
  float largest = 0;
  for (int i = 0; i < count; ++i)
    largest = std::max(largest, std::abs(values[i]));
  const float scale = Fp8ScaleFor(std::min(largest, limit));
  for (int i = 0; i < count; ++i) codes[i] = Encode(values[i] / scale);
  return scale;
}

void DecodePart(const uint8_t* codes, int count, float scale, float* values) {
  static const std::array<float, 256> kValues = ValuesOfCodes();
  for (int i = 0; i < count; ++i) values[i] = kValues[codes[i]] * scale;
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
  DecodePart(cell.codes, kLatentDim, cell.latent_scale, values);
  DecodePart(cell.codes + kLatentDim, kRopeDim, cell.rope_scale,
             values + kLatentDim);
}

Fp8Head EncodeHead(const float* values) {
  Fp8Head head = {};
  for (const int part : {0, 1}) {
    head.scales[part] = EncodePart(values + part * kHeadDim, kHeadDim,
                                   head.codes[part], Fp8Head::kLargest);
  }
  return head;
}

void DecodeHead(const Fp8Head& head, float* values) {
  for (const int part : {0, 1}) {
    DecodePart(head.codes[part], kHeadDim, head.scales[part],
               values + part * kHeadDim);
  }
}

}  // namespace kdtree::cpu
