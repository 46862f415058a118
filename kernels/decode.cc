#include "kernels/decode.h"

#include <array>
#include <cstring>

#include "kernels/vectorized.h"

namespace kdtree {
namespace {

// The values of a float's codes: a sign, `kExponent` bits and `kMantissa` bits.
template <int kExponent, int kMantissa>
constexpr auto Tabulate() {
  constexpr int kHalf = 1 << (kExponent + kMantissa);
  constexpr int kOne = 1 << kMantissa;
  constexpr int kBias = (1 << (kExponent - 1)) - 1;
  std::array<float, 2 * size_t{kHalf}> values = {};
  for (int code = 0; code < kHalf; ++code) {
    const int exponent = code / kOne;
    const int units =
        exponent == 0 ? code : (kOne + code % kOne) << (exponent - 1);
    values[code] = static_cast<float>(units) / (kOne << (kBias - 1));
    values[kHalf + code] = -values[code];
  }
  return values;
}

constexpr auto kE4m3 = Tabulate<4, 3>();
constexpr auto kE2m1 = Tabulate<2, 1>();
static_assert(kE4m3[0x01] == 0x1p-9F && kE4m3[0x38] == 1 && kE4m3[0x7E] == 448);
static_assert(kE2m1[1] == 0.5F && kE2m1[5] == 3 && kE2m1[15] == -6);

template <typename T>
T Element(const std::byte* array, size_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

KDTREE_VECTORIZED void DecodeBf16(const std::byte* row, int cols,
                                  float* __restrict out) {
  const auto* values = reinterpret_cast<const Bf16*>(row);
  // At -O2, only a loop of a known length is vectorized.
  for (int64_t first = 0; first < cols; first += 32) {
    for (int i = 0; i < 32; ++i) out[first + i] = ToFloat(values[first + i]);
  }
}

void DecodeFp8(const std::byte* row, int cols, float* out) {
  const RowLayout layout(Format::kFp8, cols);
  for (int first = 0; first < cols; first += layout.group) {
    const auto scale =
        Element<float>(row + layout.scales, first / layout.group);
    for (int i = first; i < first + layout.group; ++i) {
      out[i] = kE4m3[Element<uint8_t>(row, i)] * scale;
    }
  }
}

void DecodeNvfp4(const std::byte* row, int cols, float* out) {
  const RowLayout layout(Format::kNvfp4, cols);
  const auto gain = Element<float>(row + layout.gain, 0);
  for (int group = 0; group < cols / kNvfp4Group; ++group) {
    const float scale =
        kE4m3[Element<uint8_t>(row + layout.scales, group)] * gain;
    auto codes = Element<uint64_t>(row, group);
    for (int i = 0; i < kNvfp4Group; ++i, codes >>= 4) {
      *out++ = kE2m1[codes & 15] * scale;
    }
  }
}

KDTREE_VECTORIZED void DecodeInt4(const std::byte* row, int cols,
                                  float* __restrict out) {
  using IntLanes [[gnu::vector_size(32)]] = int32_t;
  constexpr IntLanes kShifts = {0, 4, 8, 12, 16, 20, 24, 28};
  const std::byte* scales = row + RowLayout(Format::kInt4, cols).scales;
  for (int i = 0; i < cols; i += kLanes) {
    const IntLanes levels =
        ((Element<int32_t>(row, i / kLanes) >> kShifts) & 15) - 8;
    *reinterpret_cast<Lanes*>(out + i) =
        __builtin_convertvector(levels, Lanes) *
        ToFloat(Element<Bf16>(scales, i / kInt4Group));
  }
}

}  // namespace

void DecodeRow(Format format, const std::byte* row, int cols, float* out) {
  switch (format) {
    case Format::kBf16:
      return DecodeBf16(row, cols, out);
    case Format::kFp8:
      return DecodeFp8(row, cols, out);
    case Format::kNvfp4:
      return DecodeNvfp4(row, cols, out);
    case Format::kInt4:
      return DecodeInt4(row, cols, out);
  }
}

}  // namespace kdtree
