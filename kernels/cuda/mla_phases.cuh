// The three phases of attending to a tile. Each divides it among warps in its
// own way: scores by quarter, weights by row, and values by dimension. The
// queries and the sums stay in registers.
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

// A lane's share of a row, as Mma leaves scores and takes weights. Lane 4g + t
// has head g, and the places 2t and 2t + 1 of each eight.
struct Places {
  float2 eights[kEights];
};

// A row's weights take the place of the parts of its scores.
template <int kParts>
union alignas(16) RowShared {
  float2 scores[kParts][kEights][kWarpSize];
  struct {
    uint4 by_lane[kWarpSize];
    float factors[kHeads];  // For the sums so far.
  } weights;
};

// The first phase. A warp has one quarter of the queries of kRows rows.
template <typename Cells, int kRows>
class Scorer {
 public:
  // Its nth row is the item's row `first_row + (nth ^ shuffle)`.
  __device__ __forceinline__ Scorer(const MlaAttendParams& p, const Turn& turn,
                                    int first_row, int shuffle) {
    const int head = min(blockIdx.y * kHeads + lane_ / 4, p.heads - 1);
#pragma unroll
    for (int nth = 0; nth < 2 * kPairs; ++nth) {
      const int row = first_row + (nth ^ shuffle);
      const int source = turn.row + (kRows == 1 ? 0 : min(row, turn.rows - 1));
      sources_[nth] =
          AsBf16(p.queries) + int64_t{source * p.heads + head} * kMlaCellDim;
      masks_[nth] = (row - turn.rows) >> 31;
    }
  }

  __device__ __forceinline__ void LoadQueries() {
#pragma unroll
    for (int i = 0; i < 2 * kPairs; i += 2) {
      queries_[i / 2] = LoadQueryQuarter<Cells>(
          sources_[i], sources_[i + 1], {masks_[i], masks_[i + 1]}, quarter_);
    }
  }

  // Calls take(nth row, eight, two scores).
  template <typename Take>
  __device__ __forceinline__ void Score(const Tile<typename Cells::Cell>& tile,
                                        Take take) const {
    FirstKeys keys = LoadFirstKeys(tile, 0);
#pragma unroll
    for (int first = 0; first < kEights; first += kAtOnce) {
      float4 sums[kAtOnce][kPairs] = {};
      AddRope(tile, first, keys.rope, sums);
      AddLatent(tile, first, keys.runs, sums);
      // The compiler could not move these above what `take` stores.
      if (first + kAtOnce < kEights)
        keys = LoadFirstKeys(tile, first + kAtOnce);
#pragma unroll
      for (int i = 0; i < kAtOnce * kRows; ++i) {
        const int nth = i % kRows;
        const float4 pair = sums[i / kRows][nth / 2];
        take(nth, first + i / kRows,
             nth % 2 == 0 ? float2{pair.x, pair.y} : float2{pair.z, pair.w});
      }
    }
  }

 private:
  static constexpr int kPairs = CeilDiv(kRows, 2);
  // Four chains of Mma hide each other's latency.
  static constexpr int kAtOnce = 4 / kPairs;
  using Sums = float4[kAtOnce][kPairs];

  __device__ __forceinline__ int OffsetOf(int dim) const {
    return Pinned(Tile<typename Cells::Cell>::OffsetOf(lane_ / 4) +
                  dim * Cells::kDimBytes);
  }

  struct FirstKeys {
    uint2 rope[kAtOnce];
    uint4 runs[kAtOnce];
  };

  __device__ __forceinline__ FirstKeys
  LoadFirstKeys(const Tile<typename Cells::Cell>& tile, int first) const {
    FirstKeys keys;
#pragma unroll
    for (int e = 0; e < kAtOnce; ++e)
      keys.rope[e] = Cells::RopeKeys(tile.At(first + e, rope_offset_));
#pragma unroll
    for (int e = 0; e < kAtOnce; ++e)
      keys.runs[e] = Load<uint4>(tile.At(first + e, latent_offset_));
    return keys;
  }

  __device__ __forceinline__ void AddRope(
      const Tile<typename Cells::Cell>& tile, int first, const uint2* keys,
      Sums& sums) const {
#pragma unroll
    for (int e = 0; e < kAtOnce; ++e) {
      const float even = Cells::RopeRatio(tile.OfScore(first + e, 0));
      const float odd = Cells::RopeRatio(tile.OfScore(first + e, 1));
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        Cells::Multiply(sums[e][i], queries_[i].rope, keys[e]);
        sums[e][i] = sums[e][i] * (kRows == 1 ? float4{even, odd, 1, 1}
                                              : float4{even, odd, even, odd});
      }
    }
  }

  __device__ __forceinline__ void AddLatent(
      const Tile<typename Cells::Cell>& tile, int first, uint4* runs,
      Sums& sums) const {
    constexpr int kRunSteps = Cells::kRun / 4;
#pragma unroll
    for (int k = 0; k < kLatentSteps; ++k) {
#pragma unroll
      for (int e = 0; e < kAtOnce; ++e) {
        if (k > 0 && k % kRunSteps == 0) {
          runs[e] = Load<uint4>(tile.At(first + e, latent_offset_) +
                                DimOfStep<Cells::kRun>(k) * Cells::kDimBytes);
        }
        const uint2 keys = Cells::Keys(runs[e], k % kRunSteps);
#pragma unroll
        for (int i = 0; i < kPairs; ++i)
          Cells::Multiply(sums[e][i], queries_[i].latent[k], keys);
      }
    }
  }

  const unsigned lane_ = Lane();
  const unsigned quarter_ = WarpIndex() & (kQuarters - 1);
  const int latent_offset_ = OffsetOf(LatentDimOf<Cells::kRun>(quarter_));
  const int rope_offset_ = OffsetOf(RopeDimOf(quarter_));
  const Bf16* sources_[2 * kPairs];
  uint32_t masks_[2 * kPairs];
  QueryQuarter queries_[kPairs];
};

// The second phase. A warp has one row of the item.
template <typename Cells, bool kSeveralSpans>
class Weigher {
 public:
  using Tile = cuda::Tile<typename Cells::Cell>;

  __device__ explicit Weigher(int row) : row_(row) {}

  __device__ __forceinline__ void LoadScales(const Tile& tile) {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      scales_.eights[e] = {Cells::Scale(tile.OfScore(e, 0)),
                           Cells::Scale(tile.OfScore(e, 1))};
    }
  }

  // Replaces the scores by weights. `own` is the one part that `shared` lacks,
  // if any. Returns whether the sums need scaling.
  template <int kParts>
  __device__ __forceinline__ bool Weigh(int visible, float scale,
                                        const Places* own,
                                        RowShared<kParts>& shared) {
    Places scores = AddParts(own, shared);
    if (visible + row_ < kTileTokens) [[unlikely]]
      Hide(visible + row_, scores);
    float top = -INFINITY;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const float2 s = scores.eights[e];
      const float2 by = scales_.eights[e];
      top = fmaxf(top, fmaxf(fmaf(s.x, by.x * scale, Log2(by.x)),
                             fmaf(s.y, by.y * scale, Log2(by.y))));
    }
    const bool refits = starts_span() || __any_sync(kAllLanes, top > limit_);
    const float factor = refits ? Refit(top) : 1;

    uint32_t words[kEights];
    float sums[kEights];
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const float2 s = scores.eights[e];
      const float2 by = scales_.eights[e];
      const float2 weights = {QuickExp2(fmaf(s.x, by.x * scale, -exponent())),
                              QuickExp2(fmaf(s.y, by.y * scale, -exponent()))};
      words[e] = Cells::Pack({weights.x * by.x, weights.y * by.y});
      sums[e] = Cells::Counted(weights).x + Cells::Counted(weights).y;
    }
    __syncwarp();
    shared.weights.by_lane[lane_] = {words[0], words[1], words[2], words[3]};
    if (lane_ % 4 == 0) shared.weights.factors[lane_ / 4] = factor;
    span_sum_ += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return factor != 1;
  }

  __device__ __forceinline__ void EndSpan() {
    span_sum_ += __shfl_xor_sync(kAllLanes, span_sum_, 1);
    span_sum_ += __shfl_xor_sync(kAllLanes, span_sum_, 2);
    sum_ = kSeveralSpans ? sum_ + span_sum_ : span_sum_;
    span_sum_ = 0;
    starts_span_ = true;
  }

  __device__ __forceinline__ void End(const AttendJob& job,
                                      const Turn& turn) const {
    const unsigned lane = LaneHere();
    const int head = blockIdx.y * kHeads + lane / 4;
    const int partial = turn.partial + row_ * turn.partial_stride;
    if (lane % 4 == 0 && row_ < turn.rows && head < job.p.heads)
      job.partials.states[partial * job.p.heads + head] = {exponent(), sum_};
  }

 private:
  static constexpr float kNoLimit = -0x1p30F;
  // Scaling the sums is slow, so the exponent rises in large steps. They keep a
  // span's largest weight between 2^-1 and 2^15, which FP16 holds.
  static constexpr float kStep = 16;
  // A span that lies further below an earlier one counts for nothing.
  static constexpr float kDeepest = 64;

  __device__ float exponent() const { return limit_ - (kStep - 1); }
  __device__ bool starts_span() const { return kSeveralSpans && starts_span_; }

  __device__ static float Log2(float power_of_two) {
    return static_cast<float>((__float_as_int(power_of_two) >> 23) - 127);
  }

  template <int kParts>
  __device__ __forceinline__ Places
  AddParts(const Places* own, const RowShared<kParts>& shared) const {
    Places scores;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const auto part = [&](int i) {
        return i < kParts ? shared.scores[i][e][lane_] : own->eights[e];
      };
      scores.eights[e] = {(part(0).x + part(1).x) + (part(2).x + part(3).x),
                          (part(0).y + part(1).y) + (part(2).y + part(3).y)};
    }
    return scores;
  }

  __device__ __forceinline__ void Hide(int from_token, Places& scores) const {
    const unsigned first = LaneHere() % 4 * 2;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const int place = e * 8 + first;
      if (Tile::TokenAt(place) >= from_token) scores.eights[e].x = -INFINITY;
      if (Tile::TokenAt(place + 1) >= from_token)
        scores.eights[e].y = -INFINITY;
    }
  }

  // Fits the exponent to the span's largest score so far, and returns what the
  // sums must be multiplied by.
  __device__ __forceinline__ float Refit(float top) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
    const float old = limit_;
    limit_ = fmaxf(starts_span() ? highest_ - kDeepest : old,
                   ceilf(top * (1 / kStep)) * kStep);
    highest_ = fmaxf(highest_, limit_);
    starts_span_ = false;
    const float factor = old == kNoLimit ? 1 : QuickExp2(old - limit_);
    span_sum_ *= factor;
    sum_ *= factor;
    return factor;
  }

  const unsigned lane_ = Lane();
  const int row_;
  Places scales_;
  float limit_ = kNoLimit;  // Of the scores that suit the exponent.
  float highest_ = kNoLimit;
  bool starts_span_ = true;
  float span_sum_ = 0;  // Of this lane's weights.
  float sum_ = 0;
};

// The third phase, which kWarps warps share. Each has some dimensions of kRows
// rows.
template <typename Cells, int kRows, int kWarps, bool kSeveralSpans>
class Mixer {
 public:
  static constexpr int kWarpDims = kLatentDim / kWarps;
  static constexpr int kSteps = kWarpDims / 16;

  __device__ explicit Mixer(int first_row) : first_row_(first_row) {}

  __device__ __forceinline__ Cells::Values LoadValues(
      const Tile<typename Cells::Cell>& tile, int step) const {
    return Cells::LoadValues(tile.At(0, offset_) +
                             step * 16 * Cells::kDimBytes);
  }

  // What Rescale would multiply this lane's sums of a row by.
  template <int kParts>
  __device__ __forceinline__ float2
  Factors(const RowShared<kParts>& row) const {
    return Load<float2>(row.weights.factors + lane_ % 4 * 2);
  }

  template <int kParts>
  __device__ __forceinline__ void Rescale(const RowShared<kParts>* rows) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float2 pair = Factors(rows[r]);
      const float4 factors = {pair.x, pair.y, pair.x, pair.y};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        span_[r][i] = span_[r][i] * factors;
        if (kSeveralSpans) sums_[r][i] = sums_[r][i] * factors;
      }
    }
  }

  // `values_of(step)` gives what LoadValues does.
  template <int kParts, typename ValuesOf>
  __device__ __forceinline__ void Mix(const RowShared<kParts>* rows,
                                      ValuesOf values_of) {
    uint4 weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = rows[r].weights.by_lane[lane_];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const auto [early, late] = values_of(i);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        Cells::Multiply(span_[r][i], early, {weights[r].x, weights[r].y});
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        Cells::Multiply(span_[r][i], late, {weights[r].z, weights[r].w});
    }
  }

  __device__ __forceinline__ void EndSpan() {
#pragma unroll
    for (int r = 0; kSeveralSpans && r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        sums_[r][i] = sums_[r][i] + UnpackFour(PackFour(span_[r][i]));
        span_[r][i] = {};
      }
    }
  }

  __device__ __forceinline__ void End(const AttendJob& job,
                                      const Turn& turn) const {
    const unsigned lane = LaneHere();
    const int heads = job.p.heads;
    const int head = blockIdx.y * kHeads + lane % 4 * 2;
    const int rows = kRows == 1 ? 1 : turn.rows - first_row_;
    const int partial = turn.partial + first_row_ * turn.partial_stride;
    const int stride = turn.partial_stride * heads * kLatentDim;
    Bf16* to = job.partials.latents +
               int64_t{partial * heads + head} * kLatentDim +
               warp_ * kWarpDims + lane / 4 * 8;
#pragma unroll
    for (int r = 0; r < kRows; ++r, to += stride) {
#pragma unroll
      for (int i = 0; i < kSteps; i += 4) {
        const float4* sums = (kSeveralSpans ? sums_ : span_)[r] + i;
        if (r < rows && head < heads)
          StoreHead(sums, /*odd=*/false, to + i * 16);
        if (r < rows && head + 1 < heads)
          StoreHead(sums, /*odd=*/true, to + kLatentDim + i * 16);
      }
    }
  }

 private:
  // One of this lane's two heads, from four steps.
  __device__ __forceinline__ static void StoreHead(const float4* sums, bool odd,
                                                   Bf16* to) {
    const auto pair = [&](int i) {
      return odd ? PackPair(sums[i].y, sums[i].w)
                 : PackPair(sums[i].x, sums[i].z);
    };
    __stcg(reinterpret_cast<uint4*>(to),
           uint4{pair(0), pair(1), pair(2), pair(3)});
  }

  const unsigned lane_ = Lane();
  const unsigned warp_ = WarpIndex() & (kWarps - 1);
  const int offset_ =
      Pinned(Cells::ValuesOffset(lane_) + warp_ * kWarpDims * Cells::kDimBytes);
  const int first_row_;
  float4 span_[kRows][kSteps] = {};
  float4 sums_[kRows][kSteps] = {};  // Of the spans that have ended.
};

}  // namespace kdtree::cuda
