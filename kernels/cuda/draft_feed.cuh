// Brings the drafter's KV to shared memory as tiles of BF16, from either
// format.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/draft_head.cuh"
#include "kernels/cuda/small_floats.cuh"
#include "kernels/fp8.h"

namespace kdtree::cuda {

inline constexpr int kFeedThreads = 4 * kWarpSize;

// Values in 16 bytes. Rows are padded by as much, to spread them over the
// banks.
inline constexpr int kTilePiece = 8;
using DraftTile = Bf16[kPageTokens][kDraftKvDim + kTilePiece];
static_assert(kDraftKvDim == kWarpSize * kTilePiece);

// The first position that the row at `position` sees.
__device__ inline int WindowStart(int position, int window) {
  return window == 0 ? 0 : std::max(position - window + 1, 0);
}

__device__ inline int TileCount(const Row& root, int window) {
  if (root.is_padding()) return 0;
  return 1 + CeilDiv(root.position, kPageTokens) -
         WindowStart(root.position, window) / kPageTokens;
}

// The tokens of a tile that a row sees. There may be none.
struct Visible {
  int first;
  int end;

  __device__ bool Has(int token) const { return token >= first && token < end; }
};

// One thread block's work.
struct DraftSplit {
  int stream;
  int slot;
  int context;  // The root's position.
  int window;
  bool causal;
  int first_tile;
  int end_tile;
  int kv_head;
  int first_head;
  int end_head;

  // The position of a page's first token. REQUIRES: tile > 0.
  __device__ int StartOf(int tile) const {
    return (WindowStart(context, window) / kPageTokens + tile - 1) *
           kPageTokens;
  }

  __device__ Visible SeenBy(int row, int tile) const {
    if (tile == 0) return {0, causal ? row + 1 : kBlockSize};
    return {WindowStart(context + row, window) - StartOf(tile),
            context - StartOf(tile)};
  }
};

// Where one KV head of a tile lies in the cache. Tokens that no row sees become
// zeros, as a weight of 0 would not cancel a NaN.
struct TileSource {
  __device__ TileSource(const DraftAttendParams& params,
                        const DraftSplit& split, int tile, KvFormat format)
      : visible(split.SeenBy(tile == 0 ? kBlockSize - 1 : 0, tile)) {
    const int cell = tile == 0 ? 0
                               : params.batch.page_table.Cell(
                                     split.slot, split.StartOf(tile));
    first = AsBf16(params.cache.data) +
            params.cache.Offset(params.layer, cell) +
            split.kv_head * DraftHeadWidth(format, sizeof(Bf16));
  }

  Visible visible;
  const Bf16* first;
};

// A feed lives in shared memory, and the whole block calls it. Start returns
// the place of the split's first tile: if that is tile 0, the caller writes the
// tokens that are seen. Take returns each tile in turn, until the next call.
class Bf16Feed {
 public:
  __device__ DraftTile& Start(const DraftAttendParams& params,
                              const DraftSplit& split) {
    for (int ahead = 0; ahead < kStages - 1; ++ahead)
      Fetch(params, split, split.first_tile + ahead);
    return tiles_[0];
  }

  __device__ const DraftTile& Take(const DraftAttendParams& params,
                                   const DraftSplit& split, int tile) {
    AwaitCopies<kStages - 2>();
    __syncthreads();  // This tile is whole, and the one before it is free.
    Fetch(params, split, tile + kStages - 1);
    return tiles_[(tile - split.first_tile) % kStages];
  }

 private:
  static constexpr int kStages = 4;

  // Commits one group of copies, which is empty past the split's end.
  __device__ __forceinline__ void Fetch(const DraftAttendParams& params,
                                        const DraftSplit& split, int tile) {
    if (tile < split.end_tile) {
      const TileSource source(params, split, tile, KvFormat::kReal);
      const int column = Lane() * kTilePiece;
      DraftTile& stage = tiles_[(tile - split.first_tile) % kStages];
#pragma unroll
      for (int i = 0; i < kPageTokens; i += kFeedThreads / kWarpSize) {
        const int token = i + threadIdx.x / kWarpSize;
        const bool seen = source.visible.Has(token);
        if (tile == 0 && seen) continue;
        CopyAsync(&stage[token][column],
                  source.first + token * params.cache.width + column, seen);
      }
    }
    CommitCopies();
  }

  DraftTile tiles_[kStages];
};

// Each warp fetches and decodes its own tokens of a tile, so that a code is
// decoded once and the block needs no second barrier.
class Fp8Feed {
 public:
  __device__ DraftTile& Start(const DraftAttendParams& params,
                              const DraftSplit& split) {
    for (int ahead = 0; ahead < kStages; ++ahead)
      Fetch(params, split, split.first_tile + ahead);
    Decode(split, split.first_tile);
    return tiles_[0];
  }

  __device__ const DraftTile& Take(const DraftAttendParams& params,
                                   const DraftSplit& split, int tile) {
    if (tile > split.first_tile) Decode(split, tile);
    // The warp's codes are spent, whatever the other warps are doing.
    __syncwarp();
    Fetch(params, split, tile + kStages);
    __syncthreads();  // This tile is whole, and the one before it is free.
    return tiles_[(tile - split.first_tile) % 2];
  }

 private:
  static constexpr int kStages = 4;
  static constexpr int kWarpTokens = kPageTokens * kWarpSize / kFeedThreads;
  static_assert(kWarpTokens == kBlockSize);

  __device__ static int FirstToken() {
    return threadIdx.x / kWarpSize * kWarpTokens;
  }

  // Four lanes share a token.
  __device__ __forceinline__ void Fetch(const DraftAttendParams& params,
                                        const DraftSplit& split, int tile) {
    if (tile < split.end_tile) {
      const TileSource source(params, split, tile, KvFormat::kFp8);
      const int token = threadIdx.x / 4;
      const int piece = threadIdx.x % 4;
      const bool seen = tile > 0 && source.visible.Has(token);
      const auto* from = reinterpret_cast<const uint4*>(
          source.first + token * params.cache.width);
      auto* to = reinterpret_cast<uint4*>(
          &heads_[(tile - split.first_tile) % kStages][token]);
      constexpr int kPieces = sizeof(Fp8Head) / sizeof(uint4);
#pragma unroll
      for (int i = 0; i < kPieces; i += 4) {
        if (i + piece < kPieces)
          CopyAsync(to + i + piece, from + i + piece, seen);
      }
    }
    CommitCopies();
  }

  // A lane has eight columns of each of the warp's tokens.
  __device__ __forceinline__ void Decode(const DraftSplit& split, int tile) {
    AwaitCopies<kStages - 1>();
    __syncwarp();
    if (tile == 0 && FirstToken() == 0) return;
    const int index = tile - split.first_tile;
    const int column = Lane() * kTilePiece;
    const int part = column / kHeadDim;
    const Fp8Head* heads = &heads_[index % kStages][FirstToken()];
    uint2 codes[kWarpTokens];
    uint32_t scales[kWarpTokens];  // Times 2^120, as pairs.
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      codes[i] = Load<uint2>(&heads[i].codes[part][column % kHeadDim]);
      // A power of two has no bits in the low half.
      const uint32_t bits = __float_as_uint(heads[i].scales[part] * 0x1p120F);
      scales[i] = Twice(bits, /*second=*/true);
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const auto pair = [&](uint32_t word, int half) {
        return MultiplyPairs(E4m3Pair(word, half), scales[i]);
      };
      const auto [low, high] = codes[i];
      Store(&tiles_[index % 2][FirstToken() + i][column],
            uint4{pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)});
    }
  }

  DraftTile tiles_[2];
  Fp8Head heads_[kStages][kPageTokens];
};

}  // namespace kdtree::cuda
