// A block moves one layer of one part of a page, which is contiguous on both
// sides.
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/move_pages.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    MovePagesKernel(MovePagesParams params) {
  const int layer = blockIdx.x;
  const int index = blockIdx.y;
  const int part = blockIdx.z;
  const int values = params.part_cells * params.pool.width;
  const int64_t run =
      (part * params.count + index) * params.pool.layers + layer;
  Bf16* packed = AsBf16(params.packed) + run * values;
  Bf16* cells = AsBf16(params.pool.data) +
                params.pool.Offset(layer, params.FirstCell(index, part));
  const Bf16* from = params.to_pool ? packed : cells;
  Bf16* to = params.to_pool ? cells : packed;
  AwaitPreviousKernel();
  for (int i = threadIdx.x * kPieceValues; i < values;
       i += kThreads * kPieceValues) {
    Store(to + i, Load<uint4>(from + i));
  }
}

}  // namespace

void MovePages(Queue& queue, const MovePagesParams& params) {
  queue.Launch(MovePagesKernel,
               {.blocks = dim3(params.pool.layers, params.count, params.parts),
                .threads = kThreads},
               params);
}

}  // namespace kdtree::cuda
