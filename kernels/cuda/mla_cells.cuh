// The formats of the latent cache, and how each becomes operands of Mma.
//
// Scores are summed by quarters: 128 dimensions of the latent and 16 of the
// rotated key. Mma does not care which dimension is called which, so a lane
// takes 16 adjacent bytes of a key, and the same dimensions of the query.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/fp8.h"

namespace kdtree::cuda {

inline constexpr int kEights = kTileTokens / 8;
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
  // In bytes, of a place among the first eight.
  __device__ static int OffsetOf(unsigned place) {
    return FourAt(place) * sizeof(fours[0]);
  }
  // The cell at this lane's first or second place in an eight of scores.
  __device__ const Cell& OfScore(int eight, int second) const {
    return fours[threadIdx.x % 4 + second * (kFours / 2)].cells[eight];
  }
  // What lies at `offset` for the first eight, in any eight.
  __device__ const std::byte* At(int eight, int offset) const {
    return reinterpret_cast<const std::byte*>(this) + offset +
           eight * sizeof(Cell);
  }
};

// One quarter of the queries of two rows, as the first operand of Mma.
struct QueryQuarter {
  uint4 latent[kLatentSteps];
  uint4 rope;
};

// A lane loads kRun dimensions at a time. The four that it has in a step of a
// quarter start at the sum of these two.
template <int kRun>
__device__ __forceinline__ int LatentDimOf(int quarter) {
  return quarter * (kLatentDim / kQuarters) + threadIdx.x % 4 * kRun;
}

template <int kRun>
__device__ constexpr int DimOfStep(int step) {
  return step * 4 / kRun * 4 * kRun + step * 4 % kRun;
}

__device__ __forceinline__ int RopeDimOf(int quarter) {
  return kLatentDim + quarter * (kRopeDim / kQuarters) + threadIdx.x % 4 * 4;
}

// What each format provides:
//   Keys        A step's four dimensions, from the kRun that a lane has loaded.
//   RopeKeys    The same of the rotated key.
//   Scale       What the latent must be multiplied by.
//   RopeRatio   What the rotated key must be multiplied by before that.
//   LoadValues  16 dimensions of the tile, as first operands of Multiply. A
//               lane reads at ValuesOffset from their start.
//   Counted     What two weights add to the softmax's sum.
struct Bf16Cells {
  struct alignas(16) Cell {
    Bf16 values[kMlaCellDim];
  };
  struct Values {
    uint4 early;
    uint4 late;
  };
  static constexpr int kDimBytes = 2;
  static constexpr int kRun = 16 / kDimBytes;

  __device__ static uint32_t FromQuery(uint32_t pair) { return pair; }
  __device__ static uint32_t Pack(float2 pair) {
    return PackPair(pair.x, pair.y);
  }
  __device__ static void Multiply(float4& sums, uint4 a, uint2 b) {
    Mma(sums, a, b.x, b.y);
  }

  __device__ static uint2 Keys(uint4 run, int step) {
    return {WordOf(run, 2 * step), WordOf(run, 2 * step + 1)};
  }
  __device__ static uint2 RopeKeys(const std::byte* from) {
    return Load<uint2>(from);
  }
  __device__ static float Scale(const Cell& /*cell*/) { return 1; }
  __device__ static float RopeRatio(const Cell& /*cell*/) { return 1; }

  __device__ static int ValuesOffset(unsigned lane) {
    return Tile<Cell>::OffsetOf(lane % 8) + lane / 16 * sizeof(Cell) +
           lane / 8 % 2 * 16;
  }
  __device__ __forceinline__ static Values LoadValues(const std::byte* from) {
    return {LoadMatricesTransposed(from),
            LoadMatricesTransposed(from + 2 * sizeof(Cell))};
  }

  // As they are rounded, so that the weights still sum to 1.
  __device__ static float2 Counted(float2 weights) {
    return UnpackPair(Pack(weights));
  }
};

// Codes become FP16 in half an instruction each, so all operands are FP16.
struct Fp8Cells {
  using Cell = Fp8Cell;
  using Values = Bf16Cells::Values;
  static constexpr int kDimBytes = 1;
  static constexpr int kRun = 16 / kDimBytes;

  __device__ static uint32_t FromQuery(uint32_t pair) {
    return Pack(UnpackPair(pair));
  }
  __device__ static uint32_t Pack(float2 pair) {
    return PackHalves(pair.x, pair.y);
  }
  __device__ static void Multiply(float4& sums, uint4 a, uint2 b) {
    MmaHalves(sums, a, b.x, b.y);
  }

  __device__ static uint2 Keys(uint4 run, int step) {
    return CodesToHalves(WordOf(run, step));
  }
  __device__ static uint2 RopeKeys(const std::byte* from) {
    return CodesToHalves(Load<uint32_t>(from));
  }
  __device__ static float Scale(const Cell& cell) { return cell.latent_scale; }
  // Powers of two are divided by subtracting their bits.
  __device__ static float RopeRatio(const Cell& cell) {
    const auto scales = Load<uint2>(&cell.latent_scale);
    return __uint_as_float(scales.y - scales.x + __float_as_uint(1));
  }

  __device__ static int ValuesOffset(unsigned lane) {
    return Tile<Cell>::OffsetOf(lane % 8) + lane / 8 * sizeof(Cell);
  }
  // A word of a transposed matrix has two dimensions of two places.
  __device__ __forceinline__ static Values LoadValues(const std::byte* from) {
    const uint4 codes = LoadMatricesTransposed(from);
    const auto half = [](uint32_t first, uint32_t second) {
      const uint2 low = CodesToHalves(__byte_perm(first, 0, 0x3120));
      const uint2 high = CodesToHalves(__byte_perm(second, 0, 0x3120));
      return uint4{low.x, low.y, high.x, high.y};
    };
    return {half(codes.x, codes.y), half(codes.z, codes.w)};
  }

  __device__ static float2 Counted(float2 weights) { return weights; }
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
    const int dim =
        LatentDimOf<Cells::kRun>(quarter) + DimOfStep<Cells::kRun>(k);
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
