// What the two dense kernels for decoding share.
//
// The columns are dealt, 64 at a time, into a number of slices that depends on
// the weights' shape alone. Each slice is summed in order, and the slices are
// then added in order, so a row's bits depend neither on the batch nor on which
// of the kernels ran.
#pragma once

#include "kernels/cuda/linear.h"
#include "kernels/cuda/math.cuh"
#include "kernels/cuda/read_ahead.cuh"

namespace kdtree::cuda {

inline constexpr int kMaxSlices = 8;
inline constexpr int kStepColumns = 64;

struct LinearTiling {
  int slices = 0;
  int steps = 0;         // Of the longest slice.
  int first_groups = 0;  // Of features, in the first product.
  int block_rows = 0;
  ReadAhead ahead;
  Grid grid;
};

// Slices enough to give each multiprocessor about eight warps of 16 features.
inline LinearTiling Slice(const LinearJob& job, const Gpu& gpu) {
  const int tiles = (job.first.weight.rows + job.second.weight.rows) / 16;
  const int steps = CeilDiv(job.first.weight.cols, kStepColumns);
  int slices = 1;
  while (slices < kMaxSlices && 2 * slices <= steps &&
         2 * slices * tiles <= 9 * gpu.multiprocessors) {
    slices *= 2;
  }
  return {.slices = slices, .steps = CeilDiv(steps, slices)};
}

// One step of one feature or row, in shared memory. Its 16-byte pieces are
// permuted so that LoadMatrices, which reads one piece of eight lines, touches
// every bank once.
struct Line {
  uint4 pieces[kStepColumns / 8];
};

__device__ __forceinline__ int PlaceOf(int line, int piece) {
  return line * 8 + (piece ^ line % 8);
}

// One thread's part in copying kLines lines of a matrix, step after step, with
// kThreads - 1 others. Lines that do not exist are left as they are.
template <int kLines, int kThreads>
class LineCopier {
 public:
  __device__ __forceinline__ LineCopier(const Bf16* first, int width, int lines,
                                        int first_column, int stride)
      : width_(width), stride_(stride) {
    const int line = threadIdx.x % kThreads / 8;
    const int column = first_column + threadIdx.x % 8 * 8;
    from_ = first + Pinned(line * width + column);
    lines_left_ = Pinned(min(lines, kLines) - line);
    columns_left_ = Pinned(width - column);
    place_ = Pinned(PlaceOf(line, threadIdx.x % 8));
  }

  __device__ __forceinline__ void CopyStep(Line* to) {
    // Pinned, or the address of every line would stay in a register of its own.
    const int width = Pinned(width_);
#pragma unroll
    for (int i = 0; i < kLines; i += kThreads / 8) {
      CopyAsyncIf(lines_left_ > i, to->pieces + i * 8 + (place_ ^ i % 8),
                  from_ + i * width, columns_left_ > 0);
    }
    from_ += stride_;
    columns_left_ -= stride_;
  }

  // Copies up to kSteps at once, for as long as they start within `columns`.
  template <int kSteps>
  __device__ __forceinline__ void CopySteps(Line* to, size_t step_bytes,
                                            int columns) {
#pragma unroll
    for (int i = 0; i < kLines; i += kThreads / 8) {
      const int wanted = Pinned(i < lines_left_ ? columns : 0);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        CopyAsyncIf(step * stride_ < wanted,
                    to->pieces + step * step_bytes / sizeof(uint4) + i * 8 +
                        (place_ ^ i % 8),
                    from_ + (i * width_ + step * stride_),
                    step * stride_ < columns_left_);
      }
    }
    from_ += kSteps * stride_;
    columns_left_ -= kSteps * stride_;
  }

 private:
  const int width_;
  const int stride_;
  const Bf16* from_;
  int lines_left_;
  int columns_left_;
  int place_;
};

// All that the kernels know of a format: how a step of weights is copied to a
// Tile in shared memory, and how the lanes take their operands from there and
// from the inputs. A lane's places are for the 16 or 8 lines from `first_line`,
// of which `lines` exist.
struct Bf16Lines {
  template <int kLines>
  using Tile = Line[kLines];

  template <int kLines, int kThreads>
  struct Copier : LineCopier<kLines, kThreads> {
    __device__ __forceinline__ Copier(const Matrix& weight, int first_line,
                                      int first_column, int stride)
        : LineCopier<kLines, kThreads>(
              weight.data + int64_t{first_line} * weight.cols, weight.cols,
              weight.rows - first_line, first_column, stride) {}
  };

  __device__ __forceinline__ static int WeightPlace(int first_line, int lines) {
    const int lane = Lane();
    return PlaceOf(first_line + lane % lines, lane / 16);
  }

  __device__ __forceinline__ static int InputPlace(int first_line, int lines) {
    const int lane = Lane();
    return PlaceOf(first_line + min(lane % 8, lines - 1), lane / 8);
  }

  // `line` is added to the line of `place`.
  __device__ __forceinline__ static uint4 LoadQuarter(const Line* tile,
                                                      int line, int place,
                                                      int i) {
    return LoadMatrices(tile[line].pieces + (place ^ 2 * i));
  }

  __device__ __forceinline__ static uint4 LoadHalf(const Line* lines, int place,
                                                   int i) {
    return LoadMatrices(lines->pieces + (place ^ 4 * i));
  }
};

// The operands of a step.
template <typename Lines>
struct WeightStep {
  uint4 quarters[4];

  template <typename Tile>
  __device__ __forceinline__ void LoadQuarter(const Tile& tile, int place,
                                              int i) {
    quarters[i] = Lines::LoadQuarter(tile, 0, place, i);
  }

  template <typename Tile>
  __device__ __forceinline__ void Load(const Tile& tile, int place,
                                       int line = 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      quarters[i] = Lines::LoadQuarter(tile, line, place, i);
  }
};

template <typename Lines>
struct InputStep {
  uint4 halves[2];

  __device__ __forceinline__ void LoadHalf(const Line* lines, int place,
                                           int i) {
    halves[i] = Lines::LoadHalf(lines, place, i);
  }

  __device__ __forceinline__ void Load(const Line* lines, int place) {
#pragma unroll
    for (int i = 0; i < 2; ++i) LoadHalf(lines, place, i);
  }
};

template <typename Lines>
__device__ __forceinline__ void MultiplyQuarter(
    float4& sums, const WeightStep<Lines>& weights,
    const InputStep<Lines>& inputs, int i) {
  const uint4& x = inputs.halves[i / 2];
  Mma(sums, weights.quarters[i], i % 2 == 0 ? x.x : x.z,
      i % 2 == 0 ? x.y : x.w);
}

// Lays out what Mma left as sums[row][feature].
template <int kStride>
__device__ __forceinline__ void StoreSums(float* first, float4 sums) {
  static_assert(kStride % 16 == 4, "avoids bank conflicts");
  float* to = first + threadIdx.x % 4 * 2 * kStride + Lane() / 4;
  to[0] = sums.x;
  to[kStride] = sums.y;
  to[8] = sums.z;
  to[kStride + 8] = sums.w;
}

// Where the sums of four features go.
class Destination {
 public:
  __device__ __forceinline__ Destination(const Product& product, int feature)
      : exact_stride_(product.weight.rows),
        rounded_stride_(product.out.rounded_stride),
        swiglu_(product.out.swiglu) {
    const LinearOutput& out = product.out;
    if (out.exact != nullptr) exact_ = out.exact + feature;
    if (feature >= out.rounded_features) return;
    rounded_ = out.rounded + (swiglu_ ? feature / 2 : feature);
    if (out.squares != nullptr) squares_ = out.squares + feature / 4;
    if (out.gain != nullptr) gain_ = Load<uint2>(out.gain + feature);
  }

  __device__ __forceinline__ void Put(int row, float4 sums) const {
    if (exact_ != nullptr) Store(exact_ + int64_t{row} * exact_stride_, sums);
    if (rounded_ == nullptr) return;
    if (squares_ != nullptr)
      squares_[row * (rounded_stride_ >> 2)] = SumOfSquares(sums);
    Bf16* to = rounded_ + int64_t{row} * rounded_stride_;
    if (swiglu_) {
      Store(to, PackPair(Swiglu(sums.x, sums.y), Swiglu(sums.z, sums.w)));
    } else {
      Store(to, PackFour(sums * UnpackFour(gain_)));
    }
  }

 private:
  float* exact_ = nullptr;
  Bf16* rounded_ = nullptr;
  float* squares_ = nullptr;
  int exact_stride_;
  int rounded_stride_;
  uint2 gain_ = {0x3F803F80, 0x3F803F80};  // Ones.
  bool swiglu_;
};

// Calls `body` with `slices` as its template argument.
template <int kSlices = kMaxSlices, typename Body>
__device__ __forceinline__ void WithSlices(int slices, Body body) {
  if constexpr (kSlices > 1) {
    if (slices < kSlices) return WithSlices<kSlices / 2>(slices, body);
  }
  body.template operator()<kSlices>();
}

// `load(slice)` is that slice's sums.
template <int kSlices, typename LoadSlice>
__device__ __forceinline__ float4 AddSlices(LoadSlice load) {
  float4 parts[kSlices];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) parts[i] = load(i);
#pragma unroll
  for (int i = 1; i < kSlices; ++i) parts[0] = parts[0] + parts[i];
  return parts[0];
}

}  // namespace kdtree::cuda
