// The formats of the latent cache, and how each becomes operands of Mma.
//
// Scores are summed by quarters: 128 dimensions of the latent and 16 of the
// rotated key. Mma does not care which dimension is called which, so a lane
// takes 16 adjacent bytes of a key, and the same dimensions of the query.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/fp8.h"

namespace kdtree::cuda {

inline constexpr int kQuarters = 4;
inline constexpr int kLatentSteps = kLatentDim / kQuarters / 16;

// A tile is fetched four tokens at a time. The padding spreads the fours over
// the banks, so the tokens are put in places such that each eight have one of
// every four, and neighbors lie 64 bytes apart.
template <typename Cell>
struct Tile {
  static constexpr int kFours = kTileTokens / 4;

  struct {
    Cell cells[4];
    uint4 padding;
  } fours[kFours];

  __device__ static unsigned FourAt(unsigned place) {
    return place % kFours / 2 + place % 2 * (kFours / 2);
  }
  __device__ static int TokenAt(unsigned place) {
    return FourAt(place) * 4 + place / kFours;
  }
  // Eight times `eight` plus `place`, which is below 8.
  __device__ const Cell& At(int eight, unsigned place) const {
    return fours[FourAt(place)].cells[eight];
  }
};

// An array that is moved in as few accesses as may be.
template <typename T, int kCount>
struct alignas(std::min<size_t>(16, kCount * sizeof(T))) Several {
  T at[kCount];
};

// Of two rows' heads and 16 places, laid out as by Mma.
struct Scores {
  float4 eights[2];
};

// One quarter of the queries of two rows, as the first operand of Mma.
struct QueryQuarter {
  uint4 latent[kLatentSteps];
  uint4 rope;
};

// Where the four dimensions start that this lane has in a step of a quarter, if
// it loads kRun at a time.
template <int kRun>
__device__ __forceinline__ int LatentDimOf(int quarter, int step) {
  return quarter * (kLatentDim / kQuarters) + step * 4 / kRun * 4 * kRun +
         threadIdx.x % 4 * kRun + step * 4 % kRun;
}

__device__ __forceinline__ int RopeDimOf(int quarter) {
  return kLatentDim + quarter * (kRopeDim / kQuarters) + threadIdx.x % 4 * 4;
}

// What each format provides:
//   Score       A quarter of the scores of 16 places.
//   LoadValues  16 dimensions of the tile, for Mix.
//   Mix         Their sum under the weights of 32 places and eight heads.
//   ValueScale  What a token's weight must be multiplied by before Pack.
//   Counted     What a weight adds to the softmax's sum.
struct Bf16Cells {
  struct alignas(16) Cell {
    Bf16 values[kMlaCellDim];
  };
  struct Values {
    uint4 early;
    uint4 late;
  };
  static constexpr int kRun = 8;

  __device__ static uint32_t FromQuery(uint32_t pair) { return pair; }

  __device__ __forceinline__ static Scores Score(const QueryQuarter& query,
                                                 const Tile<Cell>& tile,
                                                 int eight, int quarter) {
    const Cell* cells = &tile.At(eight, threadIdx.x % kWarpSize / 4);
    Scores scores = {};
#pragma unroll
    for (int k = 0; k < kLatentSteps; k += 2) {
      const int dim = LatentDimOf<kRun>(quarter, k);
      const uint4 keys[] = {Load<uint4>(cells[0].values + dim),
                            Load<uint4>(cells[1].values + dim)};
      for (int e = 0; e < 2; ++e)
        Mma(scores.eights[e], query.latent[k], keys[e].x, keys[e].y);
      for (int e = 0; e < 2; ++e)
        Mma(scores.eights[e], query.latent[k + 1], keys[e].z, keys[e].w);
    }
    for (int e = 0; e < 2; ++e) {
      const auto keys = Load<uint2>(cells[e].values + RopeDimOf(quarter));
      Mma(scores.eights[e], query.rope, keys.x, keys.y);
    }
    return scores;
  }

  __device__ __forceinline__ static Values LoadValues(const Tile<Cell>& tile,
                                                      int first_dim) {
    const int lane = threadIdx.x % kWarpSize;
    const auto half = [&](int eight) {
      return LoadMatricesTransposed(
          tile.At(eight + lane / 16, lane % 8).values + first_dim +
          lane / 8 % 2 * 8);
    };
    return {half(0), half(2)};
  }

  __device__ __forceinline__ static float4 Mix(const Values& values,
                                               uint4 weights) {
    float4 sums = {};
    Mma(sums, values.early, weights.x, weights.y);
    Mma(sums, values.late, weights.z, weights.w);
    return sums;
  }

  __device__ static float ValueScale(const Cell& /*cell*/) { return 1; }
  __device__ static float LogOfScale(float /*scale*/) { return 0; }
  __device__ static uint32_t Pack(float first, float second) {
    return PackPair(first, second);
  }
  // As it is rounded, so that the weights still sum to 1.
  __device__ static float Counted(float weight) {
    return UnpackPair(PackPair(0, weight)).y;
  }
};

// Codes become FP16 in half an instruction each, so all operands are FP16.
struct Fp8Cells {
  using Cell = Fp8Cell;
  using Values = Bf16Cells::Values;
  static constexpr int kRun = 16;

  __device__ static uint32_t FromQuery(uint32_t pair) {
    return PackHalves(UnpackPair(pair).x, UnpackPair(pair).y);
  }

  __device__ __forceinline__ static Scores Score(const QueryQuarter& query,
                                                 const Tile<Cell>& tile,
                                                 int eight, int quarter) {
    const Cell* cells = &tile.At(eight, threadIdx.x % kWarpSize / 4);
    const auto add = [](float4& sums, uint4 queries, uint32_t codes) {
      const uint2 keys = CodesToHalves(codes);
      MmaHalves(sums, queries, keys.x, keys.y);
    };
    Scores scores = {};
#pragma unroll
    for (int k = 0; k < kLatentSteps; k += 4) {
      const int dim = LatentDimOf<kRun>(quarter, k);
      const Several<uint32_t, 4> words[] = {
          Load<Several<uint32_t, 4>>(cells[0].codes + dim),
          Load<Several<uint32_t, 4>>(cells[1].codes + dim)};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        add(scores.eights[i % 2], query.latent[k + i / 2],
            words[i % 2].at[i / 2]);
      }
    }
    for (int e = 0; e < 2; ++e) {
      float4 rope = {};
      add(rope, query.rope,
          Load<uint32_t>(cells[e].codes + RopeDimOf(quarter)));
      const auto scales = [&](int column) {
        return Load<float2>(
            &tile.At(eight + e, threadIdx.x % 4 * 2 + column).latent_scale);
      };
      const float2 even = scales(0);
      const float2 odd = scales(1);
      scores.eights[e] =
          scores.eights[e] * float4{even.x, odd.x, even.x, odd.x} +
          rope * float4{even.y, odd.y, even.y, odd.y};
    }
    return scores;
  }

  // A word of a transposed matrix has two dimensions of two places.
  __device__ __forceinline__ static Values LoadValues(const Tile<Cell>& tile,
                                                      int first_dim) {
    const int lane = threadIdx.x % kWarpSize;
    const uint4 codes =
        LoadMatricesTransposed(tile.At(lane / 8, lane % 8).codes + first_dim);
    const auto half = [](uint32_t first, uint32_t second) {
      const uint2 low = CodesToHalves(__byte_perm(first, 0, 0x3120));
      const uint2 high = CodesToHalves(__byte_perm(second, 0, 0x3120));
      return uint4{low.x, low.y, high.x, high.y};
    };
    return {half(codes.x, codes.y), half(codes.z, codes.w)};
  }

  __device__ __forceinline__ static float4 Mix(const Values& values,
                                               uint4 weights) {
    float4 sums = {};
    MmaHalves(sums, values.early, weights.x, weights.y);
    MmaHalves(sums, values.late, weights.z, weights.w);
    return sums;
  }

  __device__ static float ValueScale(const Cell& cell) {
    return cell.latent_scale;
  }
  __device__ static float LogOfScale(float scale) {
    return static_cast<float>((__float_as_int(scale) >> 23) - 127);
  }
  __device__ static uint32_t Pack(float first, float second) {
    return PackHalves(first, second);
  }
  __device__ static float Counted(float weight) { return weight; }
};

// A lane's share of one head's query in each of two rows. `masks` clears a row
// that is absent. It also makes the compiler interleave the rows here, once,
// and not before every Mma.
template <typename Cells>
__device__ __forceinline__ QueryQuarter LoadQueryQuarter(const Bf16* first,
                                                         const Bf16* second,
                                                         uint2 masks,
                                                         int quarter) {
  const auto operand = [&](uint2 a, uint2 b) {
    return uint4{MaskAndSet(Cells::FromQuery(a.x), masks.x, 0),
                 MaskAndSet(Cells::FromQuery(b.x), masks.y, 0),
                 MaskAndSet(Cells::FromQuery(a.y), masks.x, 0),
                 MaskAndSet(Cells::FromQuery(b.y), masks.y, 0)};
  };
  QueryQuarter query;
#pragma unroll
  for (int k = 0; k < kLatentSteps; k += 2) {
    const int dim = LatentDimOf<Cells::kRun>(quarter, k);
    const auto a = Load<uint4>(first + dim);
    const auto b = Load<uint4>(second + dim);
    query.latent[k] = operand({a.x, a.y}, {b.x, b.y});
    query.latent[k + 1] = operand({a.z, a.w}, {b.z, b.w});
  }
  query.rope = operand(Load<uint2>(first + RopeDimOf(quarter)),
                       Load<uint2>(second + RopeDimOf(quarter)));
  return query;
}

}  // namespace kdtree::cuda
