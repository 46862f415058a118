// A thread moves the same 16 bytes of each of a stream's accepted rows. Sources
// are scratch cells and destinations are pages, so no order is needed.
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/tree.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = 256;

// In one token's KV, over all layers.
__host__ __device__ int Pieces(const KvPool& pool) {
  return pool.layers * pool.width / kPieceValues;
}

__global__ void __launch_bounds__(kThreads)
    CompactKvKernel(CompactKvParams params) {
  const int stream = blockIdx.x;
  AwaitPreviousKernel();
  if (stream >= *params.streams.count) return;
  const Acceptance& acceptance = params.acceptances[stream];
  const int moves = acceptance.accept_len - 1;

  // Lane i looks up the cells of move i for its warp.
  const int lane = Lane();
  int from_cell = 0;
  int to_cell = 0;
  if (lane < moves) {
    const Row& row =
        params.batch
            .rows[params.first_rows[stream] + acceptance.accepted_path[lane]];
    from_cell = row.cell;
    to_cell = params.batch.page_table.Cell(row.slot, row.position);
  }
  int from[kMaxTreeDepth];
  int to[kMaxTreeDepth];
#pragma unroll
  for (int i = 0; i < kMaxTreeDepth; ++i) {
    from[i] = __shfl_sync(kAllLanes, from_cell, i);
    to[i] = __shfl_sync(kAllLanes, to_cell, i);
  }

  int piece = blockIdx.y * kThreads + threadIdx.x;
  KvPool pool = params.target;
  if (piece >= Pieces(pool)) {
    piece -= Pieces(pool);
    pool = params.draft;
  }
  if (piece >= Pieces(pool)) return;
  const int layer = piece * kPieceValues / pool.width;
  Bf16* column = AsBf16(pool.data) + piece * kPieceValues % pool.width;

  uint4 values[kMaxTreeDepth] = {};
#pragma unroll
  for (int i = 0; i < kMaxTreeDepth; ++i) {
    if (i < moves)
      values[i] =
          Load<uint4>(column + pool.Offset(layer, pool.share.Place(from[i])));
  }
#pragma unroll
  for (int i = 0; i < kMaxTreeDepth; ++i) {
    if (i < moves && pool.share.Holds(to[i]))
      Store(column + pool.Offset(layer, pool.share.Place(to[i])), values[i]);
  }
}

}  // namespace

void CompactKv(Queue& queue, const CompactKvParams& params) {
  if (params.batch.plain) return;  // Roots are written straight to their pages.
  const int pieces = Pieces(params.target) + Pieces(params.draft);
  queue.Launch(
      CompactKvKernel,
      {.blocks = dim3(params.streams.capacity, CeilDiv(pieces, kThreads)),
       .threads = kThreads},
      params);
}

}  // namespace kdtree::cuda
