// The three phases of attending to a tile. Each divides it among its warps in
// its own way: scores by quarter and by rows or tokens, weights by row and
// head, and values by dimension. The queries and the sums stay in registers.
//
// A row gets the same bits from any choice of template arguments but Cells.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_cells.cuh"
#include "kernels/cuda/mla_feed.cuh"

namespace kdtree::cuda {

inline constexpr int kHeads = 8;  // That a block takes.

struct AttendJob {
  MlaAttendParams p;
  const AttentionItem* lists;
  int list_size;
  float scale;        // Of scores, to base 2.
  const void* cells;  // Of the layer.
  Partials partials;
};

// What the phases hand on. The padding is against bank conflicts.
using ScorePart = float[kHeads][kTileTokens + 4];

struct alignas(16) RowWeights {
  uint16_t weights[kHeads][kTileTokens + 8];
  float tile_factors[kHeads];
  float sum_factors[kHeads];
};

// Adds neighbors, then neighboring sums, and so on.
template <int kCount>
__device__ __forceinline__ float SumInPairs(const float* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    return SumInPairs<kCount / 2>(values) +
           SumInPairs<kCount / 2>(values + kCount / 2);
  }
}

// The first phase, which kWarps warps share. Each has two rows' queries, and
// leaves one of the kParts in which their scores are summed.
template <typename Cells, int kRows, int kWarps, int kParts>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const MlaAttendParams& p,
                                    const Turn& turn) {
    const int head = min(blockIdx.y * kHeads + lane_ / 4, p.heads - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row =
          turn.row + (kRows == 1 ? 0 : min(first_row() + i, turn.rows - 1));
      sources_[i] =
          AsBf16(p.queries) + int64_t{row * p.heads + head} * kMlaCellDim;
    }
    const int absent = first_row() - turn.rows;
    masks_ = {static_cast<uint32_t>(absent >> 31),
              static_cast<uint32_t>((absent + 1) >> 31)};
  }

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int i = 0; i < kPartQuarters; ++i) {
      queries_[i] = LoadQueryQuarter<Cells>(sources_[0], sources_[1], masks_,
                                            part() * kPartQuarters + i);
    }
  }

  // `out` is by row, then part.
  __device__ __forceinline__ void Score(const Tile<typename Cells::Cell>& tile,
                                        ScorePart* out) const {
    const int first_eight = warp_ / kParts / kPairs * kEights;
    ScorePart* rows = &out[first_row() * kParts + part()];
#pragma unroll
    for (int done = 0; done < kEights; done += 2) {
      const int eight = first_eight + done;
      Scores scores[kPartQuarters];
#pragma unroll
      for (int i = 0; i < kPartQuarters; ++i) {
        scores[i] =
            Cells::Score(queries_[i], tile, eight, part() * kPartQuarters + i);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        float4 sums = scores[0].eights[e];
        if constexpr (kPartQuarters > 1) sums = sums + scores[1].eights[e];
        const int place = (eight + e) * 8 + lane_ % 4 * 2;
        Store(&rows[0][lane_ / 4][place], float2{sums.x, sums.y});
        if (kRows > 1)
          Store(&rows[kParts][lane_ / 4][place], float2{sums.z, sums.w});
      }
    }
  }

 private:
  static constexpr int kPartQuarters = kQuarters / kParts;
  static constexpr int kPairs = CeilDiv(kRows, 2);
  static constexpr int kEights = kTileTokens / 8 * kParts * kPairs / kWarps;

  __device__ int part() const { return warp_ % kParts; }
  __device__ int first_row() const { return warp_ / kParts % kPairs * 2; }

  const unsigned lane_ = threadIdx.x % kWarpSize;
  const unsigned warp_ = WarpIndex() & (kWarps - 1);
  const Bf16* sources_[2];
  uint2 masks_;
  QueryQuarter queries_[kPartQuarters];
};

// The second phase, which kWarps warps share. A thread has some places of one
// row and head.
template <typename Cells, int kRows, int kWarps, int kParts>
class Weigher {
 public:
  using Tile = cuda::Tile<typename Cells::Cell>;

  // Leaves the tile's weights, on a scale of its own, and the factor that takes
  // them to the scale of the sums. Returns whether that has changed, too.
  __device__ __forceinline__ bool Weigh(const Tile& tile, const Turn& turn,
                                        float scale, const ScorePart* in,
                                        RowWeights* out) {
    Several<float, kPlaces> parts[kParts];
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      parts[i] = Load<Several<float, kPlaces>>(
          &in[row_ * kParts + i][head_][first_place_]);
    }
    float scores[kPlaces];
    float value_scales[kPlaces];
    float top = kNoExponent;
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const unsigned place = first_place_ + i;
      float terms[kParts];
#pragma unroll
      for (int j = 0; j < kParts; ++j) terms[j] = parts[j].at[i];
      const bool seen = Tile::TokenAt(place) < turn.visible + row_;
      scores[i] = fmaf(SumInPairs<kParts>(terms), scale, seen ? 0 : -INFINITY);
      value_scales[i] = Cells::ValueScale(tile.At(place / 8, place % 8));
      top = fmaxf(top, scores[i] + Cells::LogOfScale(value_scales[i]));
    }
    top = CeilingOfHead(top);

    float counted[kPlaces];
    float weights[kPlaces + 1] = {};
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const float weight = QuickExp2(scores[i] - top);
      counted[i] = Cells::Counted(weight);
      weights[i] = weight * value_scales[i];
    }
    StoreWeights(weights, &out[row_].weights[head_][first_place_]);
    tile_sum_ = SumInPairs<kPlaces>(counted);

    if (exponent_ == kNoExponent) exponent_ = top;
    const bool outgrown = top > exponent_ + kHeadroom;
    sum_factor_ = outgrown ? QuickExp2(exponent_ - top) : 1;
    if (outgrown) exponent_ = top;
    tile_factor_ = QuickExp2(top - exponent_);
    out[row_].sum_factors[head_] = sum_factor_;
    out[row_].tile_factors[head_] = tile_factor_;
    return outgrown;
  }

  // The part of Weigh that no other phase waits for.
  __device__ __forceinline__ void AddTile() {
#pragma unroll
    for (int distance = 1; distance < kHeadLanes; distance *= 2)
      tile_sum_ += __shfl_xor_sync(kAllLanes, tile_sum_, distance);
    span_sum_ = fmaf(tile_sum_, tile_factor_, span_sum_ * sum_factor_);
    if (kRows < kItemRows) earlier_sum_ *= sum_factor_;
  }

  __device__ __forceinline__ void EndSpan() {
    earlier_sum_ += span_sum_;
    span_sum_ = 0;
  }

  __device__ __forceinline__ void End(const AttendJob& job,
                                      const Turn& turn) const {
    const int head = blockIdx.y * kHeads + head_;
    if (first_place_ > 0 || row_ >= turn.rows || head >= job.p.heads) return;
    const int partial = turn.partial + row_ * turn.partial_stride;
    job.partials.states[partial * job.p.heads + head] = {
        exponent_, earlier_sum_ + span_sum_};
  }

 private:
  static constexpr int kPlaces = kRows * kHeads / kWarps;
  static constexpr int kHeadLanes = kTileTokens / kPlaces;
  static constexpr float kNoExponent = -0x1p30F;
  // Scaling the sums is slow, so it is put off until they might overflow.
  static constexpr float kHeadroom = 24;

  __device__ __forceinline__ static float CeilingOfHead(float value) {
    if constexpr (kHeadLanes == kWarpSize) {
      return __reduce_max_sync(kAllLanes, static_cast<int>(ceilf(value)));
    } else {
#pragma unroll
      for (int distance = 1; distance < kHeadLanes; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
      return ceilf(value);
    }
  }

  __device__ __forceinline__ static void StoreWeights(const float* weights,
                                                      uint16_t* to) {
    Several<uint32_t, CeilDiv(kPlaces, 2)> pairs;
#pragma unroll
    for (int i = 0; i < kPlaces; i += 2)
      pairs.at[i / 2] = Cells::Pack(weights[i], weights[i + 1]);
    kPlaces == 1 ? Store<uint16_t>(to, pairs.at[0]) : Store(to, pairs);
  }

  const int row_ = kRows == 1 ? 0 : threadIdx.x / kHeadLanes / kHeads;
  const int head_ = threadIdx.x / kHeadLanes % kHeads;
  const int first_place_ = threadIdx.x % kHeadLanes * kPlaces;
  float exponent_ = kNoExponent;
  float tile_sum_;
  float tile_factor_;
  float sum_factor_;
  float span_sum_ = 0;
  float earlier_sum_ = 0;
};

// The third phase, which kWarps warps share. Each has some dimensions of every
// row and head, and takes their values from the tile in one pass or in two.
template <typename Cells, int kRows, int kWarps, int kPasses>
class Mixer {
 public:
  __device__ __forceinline__ void LoadValues(
      const Tile<typename Cells::Cell>& tile, int pass) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      values_[i] =
          Cells::LoadValues(tile, warp_ * kWarpDims + (pass * kHeld + i) * 16);
  }

  // Whether Rescale would change this lane's sums of the first row.
  __device__ __forceinline__ bool IsOutgrown(const RowWeights* rows) const {
    const float4 factors = OfHeads(rows->sum_factors);
    return factors.x != 1 || factors.y != 1;
  }

  __device__ __forceinline__ void Rescale(const RowWeights* rows) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float4 factors = OfHeads(rows[r].sum_factors);
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) {
        span_[r][i] = span_[r][i] * factors;
        earlier_[r][i] = earlier_[r][i] * factors;
      }
    }
  }

  __device__ __forceinline__ void Mix(int pass, const RowWeights* rows) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const uint4 weights =
          LoadMatrices(&rows[r].weights[lane_ % 8][lane_ / 8 * 8]);
      const float4 factors = OfHeads(rows[r].tile_factors);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        float4& sums = span_[r][pass * kHeld + i];
        sums = sums + Cells::Mix(values_[i], weights) * factors;
      }
    }
  }

  __device__ __forceinline__ void EndSpan() {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kValueTiles; ++i) {
        earlier_[r][i] = Total(r, i);
        span_[r][i] = {};
      }
    }
  }

  __device__ __forceinline__ void End(const AttendJob& job,
                                      const Turn& turn) const {
    const int heads = job.p.heads;
    const int head = blockIdx.y * kHeads + lane_ % 4 * 2;
    const int rows = kRows == 1 ? 1 : turn.rows;
    const int stride = turn.partial_stride * heads * kLatentDim;
    float* to = job.partials.latents +
                int64_t{turn.partial * heads + head} * kLatentDim +
                warp_ * kWarpDims + lane_ / 4 * 4;
#pragma unroll
    for (int r = 0; r < kRows; ++r, to += stride) {
#pragma unroll
      for (int i = 0; i < kValueTiles; i += 2) {
        const float4 a = Total(r, i);
        const float4 b = Total(r, i + 1);
        if (r < rows && head < heads)
          __stcg(reinterpret_cast<float4*>(to + i * 16),
                 float4{a.x, a.z, b.x, b.z});
        if (r < rows && head + 1 < heads)
          __stcg(reinterpret_cast<float4*>(to + kLatentDim + i * 16),
                 float4{a.y, a.w, b.y, b.w});
      }
    }
  }

 private:
  static constexpr int kWarpDims = kLatentDim / kWarps;
  static constexpr int kValueTiles = kWarpDims / 16;
  static constexpr int kHeld = kValueTiles / kPasses;

  __device__ __forceinline__ float4 OfHeads(const float* by_head) const {
    const auto pair = Load<float2>(by_head + lane_ % 4 * 2);
    return {pair.x, pair.y, pair.x, pair.y};
  }

  __device__ __forceinline__ float4 Total(int r, int i) const {
    return kRows == kItemRows ? span_[r][i] : earlier_[r][i] + span_[r][i];
  }

  const unsigned lane_ = threadIdx.x % kWarpSize;
  const unsigned warp_ = WarpIndex() & (kWarps - 1);
  Cells::Values values_[kHeld];
  float4 span_[kRows][kValueTiles] = {};
  float4 earlier_[kRows][kValueTiles] = {};
};

}  // namespace kdtree::cuda
