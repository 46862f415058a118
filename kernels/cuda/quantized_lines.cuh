// FP8 and NVFP4 weights for the dense kernels, in place of Bf16Lines.
//
// Lane 4g + t decodes the columns 16t to 16t + 15 of a step, in the lines g and
// g + 8, and reads the same columns of the inputs. Each weight is rounded to
// BF16, once.
#pragma once

#include "kernels/cuda/linear_tile.cuh"
#include "kernels/cuda/small_floats.cuh"

namespace kdtree::cuda {

inline constexpr int kChunkColumns = 16;
inline constexpr int kStepChunks = kStepColumns / kChunkColumns;

// A format's part: for a chunk, its Codes, the offset in its row of a word that
// goes with it, and its scale, given the words of its step.
struct Fp8Chunks {
  static constexpr Format kFormat = Format::kFp8;
  using Codes = uint4;

  __device__ __forceinline__ static int WordOffset(const RowLayout& layout,
                                                   int column) {
    return layout.scales +
           (layout.group == kFp8Block ? column >> 7 : column >> 5) * 4;
  }
  __device__ __forceinline__ static float Scale(const uint32_t* words,
                                                int chunk) {
    return __uint_as_float(words[chunk]);
  }
  __device__ __forceinline__ static uint32_t Pair(Codes codes, int i) {
    return E4m3Pair(WordOf(codes, i / 2), i % 2);
  }
};

struct Nvfp4Chunks {
  static constexpr Format kFormat = Format::kNvfp4;
  using Codes = uint2;

  // The even chunks bring the step's four scales, and the odd ones the gain.
  __device__ __forceinline__ static int WordOffset(const RowLayout& layout,
                                                   int column) {
    return column & kChunkColumns ? layout.gain
                                  : layout.scales + (column >> 6) * 4;
  }
  __device__ __forceinline__ static float Scale(const uint32_t* words,
                                                int chunk) {
    const uint32_t scale =
        MultiplyPairs(E4m3Pair(words[0] >> 8 * chunk, 0), kPairOfPowers<120>);
    return UnpackPair(scale).x * __uint_as_float(words[1]);
  }
  __device__ __forceinline__ static uint32_t Pair(Codes codes, int i) {
    return MultiplyPairs(E2m1Pair(i < 4 ? codes.x : codes.y, i % 4),
                         kPairOfPowers<6>);
  }
};

template <typename Chunks>
struct QuantizedLines {
  using Codes = typename Chunks::Codes;

  template <int kLines>
  struct alignas(16) Tile {
    Codes codes[kLines * kStepChunks];
    uint32_t words[kLines * kStepChunks];
  };

  // Lines that do not exist are left as they are, and columns are zero.
  template <int kLines, int kThreads>
  class Copier {
   public:
    __device__ __forceinline__ Copier(const Matrix& weight, int first_line,
                                      int first_column, int stride)
        : layout_(Chunks::kFormat, weight.cols),
          cols_(weight.cols),
          stride_(stride),
          place_(threadIdx.x % kThreads),
          lines_left_(weight.rows - first_line - place_ / kStepChunks),
          row_(reinterpret_cast<const std::byte*>(weight.data) +
               int64_t{first_line + place_ / kStepChunks} * layout_.bytes),
          column_(first_column + place_ % kStepChunks * kChunkColumns) {}

    __device__ __forceinline__ void CopyStep(Tile<kLines>& to) {
      constexpr int kAtOnce = kThreads / kStepChunks;
      const bool present = column_ < cols_;
      const int column = present ? column_ : 0;
      const int codes = (column >> 4) * sizeof(Codes);
      const int word = Chunks::WordOffset(layout_, column);
#pragma unroll
      for (int i = 0; i < kLines; i += kAtOnce) {
        const std::byte* row = row_ + i * layout_.bytes;
        const int place = place_ + i * kStepChunks;
        CopyBytesAsyncIf<sizeof(Codes)>(i < lines_left_, &to.codes[place],
                                        row + codes, present);
        CopyBytesAsyncIf<4>(i < lines_left_, &to.words[place], row + word,
                            present);
      }
      column_ += stride_;
    }

   private:
    const RowLayout layout_;
    const int cols_;
    const int stride_;
    const int place_;
    const int lines_left_;
    const std::byte* const row_;
    int column_;
  };

  __device__ __forceinline__ static int WeightPlace(int first_line, int) {
    return first_line * kStepChunks + Lane();
  }

  __device__ __forceinline__ static int InputPlace(int first_line, int lines) {
    const int lane = Lane();
    return PlaceOf(first_line + min(lane / 4, lines - 1), lane % 4 * 2);
  }

  template <int kLines>
  __device__ __forceinline__ static uint4 LoadQuarter(const Tile<kLines>& tile,
                                                      int line, int place,
                                                      int i) {
    const int upper = line * kStepChunks + place;
    const int lower = kLines > 8 ? upper + 8 * kStepChunks : upper;
    const auto scale = [&](int at) {
      return Chunks::Scale(&tile.words[at & -kStepChunks],
                           at & (kStepChunks - 1));
    };
    const SplitScales scales = SplitScales::Of(scale(upper), scale(lower));
    const auto pair = [&](bool is_lower, int k) {
      const Codes codes = tile.codes[is_lower ? lower : upper];
      return scales.Apply(Chunks::Pair(codes, 2 * i + k), is_lower);
    };
    if (kLines <= 8) return {pair(false, 0), 0, pair(false, 1), 0};
    return {pair(false, 0), pair(true, 0), pair(false, 1), pair(true, 1)};
  }

  __device__ __forceinline__ static uint4 LoadHalf(const Line* lines, int place,
                                                   int i) {
    return lines->pieces[place ^ i];
  }
};

}  // namespace kdtree::cuda
