// Multi-head latent attention in expanded form, for the long chunks of prompts.
//
// A head's own keys and values cost 320 products for each pair of tokens, where
// the latent costs 1,088, but they must be made first. They are made a piece of
// the context at a time, so the memory does not grow with the prompt.
//
// Where the cache is dealt out, the ranks first gather each piece. A long
// chunk's queries and results would be more to send than its context is.
#pragma once

#include "kernels/arena.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/linear.h"
#include "kernels/cuda/mla.h"
#include "kernels/limits.h"

namespace kdtree::cuda {

// The front of `batch` that is left to the absorbed form. The rest are its last
// chunks, for as long as each is quicker expanded.
Batch AbsorbedPart(const Batch& batch);

inline constexpr int kTileRows = 128;
inline constexpr int kTileKeys = 64;

// Lines are padded against bank conflicts while they are still in global
// memory, so that a tile is one bulk copy.
using HeadLine = Bf16[kHeadDim + 8];
using RopeLine = Bf16[kRopeDim + 8];

// Some of a context. It is padded with zeros to a multiple of kTileKeys.
struct Piece {
  int capacity = 0;             // In tokens.
  Bf16* latents = nullptr;      // [capacity, kLatentDim].
  RopeLine* rotated = nullptr;  // [capacity]: the end of every key.
  HeadLine* keys = nullptr;     // [heads, capacity].
  HeadLine* values = nullptr;   // The same.
};

// What a chunk's rows have gathered so far. A chunk with too few rows to fill
// the GPU has each piece split, and each split has sums of its own.
struct RunningSums {
  int capacity = 0;                // Of splits times rows.
  float* values = nullptr;         // [splits, rows, heads, kHeadDim].
  SoftmaxState* states = nullptr;  // [splits, rows, heads].
};

struct PromptScratch {
  static PromptScratch Take(Arena& arena, const OpLimits& limits);

  Piece piece;
  RunningSums sums;
  // For a cache that is dealt out: a piece's cells as they are stored. This
  // rank's, and those of all by rank.
  Bf16* own_cells = nullptr;
  Bf16* all_cells = nullptr;
};

// Finishes MlaProject for the rows from `first_row` on. Their queries are not
// absorbed, and fill only the first kQueryDim places of each head's.
void CacheAndRotate(Queue& queue, const MlaProjectParams& params,
                    const MlaProjections& projections, int first_row);

// MlaAttend for the chunks that follow `absorbed`. Only a cache that is dealt
// out needs `collective`.
void AttendExpanded(Queue& queue, const Blas& blas, GpuCollective* collective,
                    const MlaAttendParams& params, const Batch& absorbed,
                    const PromptScratch& scratch);

// One chunk's attention over one piece, as prompt_attend.cu takes it.
struct PieceJob {
  const Bf16* queries = nullptr;  // [rows, heads, kMlaCellDim].
  int rows = 0;
  int heads = 0;
  int position = 0;  // Of the first row.
  float scale = 0;   // To scores in base 2.
  Piece piece;
  int begin = 0;  // The positions that the piece holds.
  int end = 0;
  RunningSums sums;  // Not read for the piece that begins at 0.
  int splits = 1;
};

// The number of splits with which `job` would end soonest.
int ChooseSplits(const PieceJob& job, const Gpu& gpu);

void AttendPiece(Queue& queue, const PieceJob& job);

}  // namespace kdtree::cuda
