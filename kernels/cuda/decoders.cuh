// How FP8, NVFP4 and BF16 experts lie in panels, and become tensor-core
// operands. The lanes share out a panel as panels.cuh describes.
// Kernels take one of these, or Int4Decoder, as a template argument.
#pragma once

#include <cstdint>

#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/small_floats.cuh"

namespace kdtree::cuda {

struct Bf16Decoder {
  static constexpr Format kFormat = Format::kBf16;
  static constexpr float kUnit = 1;

  struct Panel {
    uint4 operands[4][kWarpSize];
  };
  using Packed = GroupOperands;

  template <typename LoadCodes>
  __device__ __forceinline__ static Packed Fetch(const Panel& panel, int,
                                                 LoadCodes load) {
    const auto operand = [&](int i) {
      return load(&panel.operands[i][Lane()]);
    };
    return {{operand(0), operand(1)}, {operand(2), operand(3)}};
  }

  __device__ __forceinline__ static GroupOperands Decode(const Packed& packed) {
    return packed;
  }

  __device__ static void Pack(const LaneRows& from, Panel& panel, int) {
    const GroupOperands all =
        Arrange([&](int feature, int i) { return from.Codes(feature, i); });
    for (int i = 0; i < 4; ++i) {
      panel.operands[i][Lane()] = i < 2 ? all.low[i] : all.high[i - 2];
    }
  }
};

// Each weight is rounded to BF16, once.
struct Fp8Decoder {
  static constexpr Format kFormat = Format::kFp8;
  static constexpr float kUnit = 1;

  struct Panel {
    // For each group, columns 0 to 3 of the lane's features, and then 4 to 7.
    uint4 codes[2][2][kWarpSize];
    SplitScales scales[2];  // For each group, of the even and the odd features.
  };
  struct Packed {
    uint4 codes[2];
    SplitScales scales;
  };

  template <typename LoadCodes>
  __device__ __forceinline__ static Packed Fetch(const Panel& panel, int group,
                                                 LoadCodes load) {
    const int lane = Lane();
    return {{load(&panel.codes[group][0][lane]),
             load(&panel.codes[group][1][lane])},
            panel.scales[group]};
  }

  __device__ __forceinline__ static GroupOperands Decode(const Packed& packed) {
    return Arrange([&](int feature, int i) {
      return packed.scales.Apply(
          E4m3Pair(WordOf(packed.codes[i / 2], feature), i % 2),
          feature % 2 == 1);
    });
  }

  __device__ static void Pack(const LaneRows& from, Panel& panel, int group) {
    const int lane = Lane();
    for (int i = 0; i < 2; ++i) {
      panel.codes[group][i][lane] =
          EachFeature([&](int feature) { return from.Codes(feature, i); });
    }
    if (lane > 0) return;
    panel.scales[group] =
        SplitScales::Of(from.Scale<float>(0), from.Scale<float>(1));
  }
};

// A code times its scale has six significant bits, so no weight is rounded. The
// gain is left to the kernel, which applies it to the sums.
struct Nvfp4Decoder {
  static constexpr Format kFormat = Format::kNvfp4;
  static constexpr float kUnit = 0x1p7F;

  struct Panel {
    uint4 codes[4][kWarpSize];  // A word from Knit for each of the features.
    uint32_t scales[4][kWarpSize / 2];  // Eight bits of each, by lane / 2.
  };
  struct Packed {
    uint4 codes;
    uint32_t scales;
  };

  // Shifts four pairs from E2m1Pair into the gaps between each other's bits.
  // Only one bit of the last does not fit where a single shift would put it.
  __device__ static uint32_t Knit(uint32_t codes) {
    const uint32_t third = E2m1Pair(codes, 2);
    const uint32_t last = E2m1Pair(codes, 3);
    return E2m1Pair(codes, 0) >> 6 | E2m1Pair(codes, 1) >> 2 |
           __funnelshift_l(third, third, 4) | (last & ~kStrayBits) |
           (last & kStrayBits) << 8;
  }

  __device__ __forceinline__ static uint32_t Unknit(uint32_t word, int i) {
    if (i == 0) return word << 6 & kE2m1Bits;
    if (i == 1) return word << 2 & kE2m1Bits;
    if (i == 2) return __funnelshift_r(word, word, 4) & kE2m1Bits;
    return MaskAndSet(word >> 8, kStrayBits, word & kE2m1Bits & ~kStrayBits);
  }

  template <typename LoadCodes>
  __device__ __forceinline__ static Packed Fetch(const Panel& panel, int group,
                                                 LoadCodes load) {
    const int lane = Lane();
    return {load(&panel.codes[group][lane]), panel.scales[group][lane / 2]};
  }

  __device__ __forceinline__ static GroupOperands Decode(const Packed& packed) {
    const auto widen = [](uint32_t bits) {
      return MaskAndSet(bits, kScaleBits, 0x70007000);
    };
    const uint32_t scales[2] = {
        widen(packed.scales),
        widen(__funnelshift_r(packed.scales, packed.scales, 8))};
    return Arrange([&](int feature, int i) {
      return MultiplyPairs(Unknit(WordOf(packed.codes, feature), i),
                           Twice(scales[feature / 2], feature % 2 == 1));
    });
  }

  __device__ static void Pack(const LaneRows& from, Panel& panel, int group) {
    const int lane = Lane();
    panel.codes[group][lane] = EachFeature([&](int feature) -> uint32_t {
      const uint32_t scale = from.Scale<uint8_t>(feature);
      if (scale % 0x80 == 0) return 0;
      return Knit(from.Codes(feature, 0) ^ scale / 0x80 * 0x88888888);
    });
    if (lane % 2 == 1) return;
    const auto narrow = [&](int feature) {
      const uint32_t codes =
          from.Scale<uint8_t>(feature) | from.Scale<uint8_t>(feature + 1) << 8;
      const uint32_t values =
          MultiplyPairs(E4m3Pair(codes, 0), kPairOfPowers<120>);
      return MultiplyPairs(values, kPairOfPowers<119>) & kScaleBits;
    };
    panel.scales[group][lane / 2] =
        narrow(0) | __funnelshift_l(narrow(2), narrow(2), 8);
  }

 private:
  // Of a BF16 that is a scale times 2^119. The others are the same for all,
  // once the codes have taken on its sign, or have been cleared if it is zero.
  static constexpr uint32_t kScaleBits = 0x0FF00FF0;
  static constexpr uint32_t kStrayBits = 0x00400040;
};

// Groups of 32 columns in a panel.
template <typename Decoder>
inline constexpr int kGroupsOf = PanelColumns(Decoder::kFormat) / kGroupColumns;

template <typename Decoder>
inline constexpr bool kHasGains = Decoder::kFormat == Format::kNvfp4;

// For each expert, the gains of that half's even and odd features.
__host__ __device__ inline float2* GainsOf(const ExpertBank& bank, Half half) {
  const size_t panels = ShapeOf(bank).panels();
  return reinterpret_cast<float2*>(bank.data + bank.experts * panels *
                                                   PanelBytes(bank.format)) +
         (half == Half::kUp ? 0 : bank.experts);
}

// Calls `use` with the decoder for `format`.
template <typename Use>
void WithDecoder(Format format, Use use) {
  const auto checked = [&]<typename Decoder>(Decoder decoder) {
    static_assert(sizeof(typename Decoder::Panel) ==
                  PanelBytes(Decoder::kFormat));
    use(decoder);
  };
  switch (format) {
    case Format::kBf16:
      return checked(Bf16Decoder{});
    case Format::kFp8:
      return checked(Fp8Decoder{});
    case Format::kNvfp4:
      return checked(Nvfp4Decoder{});
    case Format::kInt4:
      return checked(Int4Decoder{});
  }
}

}  // namespace kdtree::cuda
