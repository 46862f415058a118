// The ops that turn a plan into rows. Each thread writes one item.
#include <algorithm>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/tree.h"
#include "kernels/tree.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = 256;

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

Grid ThreadPerItem(int items, size_t shared_bytes = 0) {
  return {.blocks = dim3(CeilDiv(items, kThreads)),
          .threads = kThreads,
          .shared_bytes = shared_bytes};
}

__device__ int Item() { return blockIdx.x * kThreads + threadIdx.x; }

__global__ void ApplyPlanKernel(ApplyPlanParams params) {
  AwaitPreviousKernel();
  if (Item() < params.grant_count) {
    const PageGrant grant = params.grants[Item()];
    const PageTable& table = params.page_table;
    table.pages[grant.slot * table.pages_per_slot + grant.index] = grant.page;
  }
  if (Item() < params.reset_count) {
    const CursorReset reset = params.resets[Item()];
    params.cursors[reset.slot] = reset.cursor;
  }
}

__global__ void DraftBlocksKernel(DraftBlocksParams params) {
  AwaitPreviousKernel();
  const int stream = Item() / kBlockSize;
  if (stream >= params.streams.capacity) return;
  params.rows[Item()] = BlockRow(params, stream, Item() % kBlockSize);
}

struct PackShared {
  Scan::TempStorage scan;
  int starts[kThreads];
};

struct Place {
  int segment = -1;  // -1 if no segment holds the row.
  int index = 0;
};

// Finds `row` among segments of rows_of(segment) rows that lie end to end from
// 0. The whole block calls this; every block repeats the scan, which is quicker
// than waiting for another kernel.
template <typename RowsOf>
__device__ Place Locate(int row, int segments, RowsOf rows_of) {
  PackShared& shared = *SharedMemory<PackShared>();
  Place place;
  for (int first = 0, begin = 0; first < segments; first += kThreads) {
    const int segment = first + threadIdx.x;
    int start = 0;
    int rows = 0;
    Scan(shared.scan)
        .ExclusiveSum(segment < segments ? rows_of(segment) : 0, start, rows);
    shared.starts[threadIdx.x] = begin + start;
    __syncthreads();
    if (row >= begin && row < begin + rows) {
      int found = 0;
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (shared.starts[found + step] <= row) found += step;
      }
      place = {.segment = first + found, .index = row - shared.starts[found]};
    }
    begin += rows;
    __syncthreads();
  }
  return place;
}

__global__ void __launch_bounds__(kThreads)
    PackRowsKernel(PackRowsParams params) {
  AwaitPreviousKernel();
  const int row = Item();
  const int chunk_row = row - params.batch.tree_rows;
  const Place in_tree = Locate(row, *params.streams.count, [&](int stream) {
    return params.trees[stream].actual;
  });
  const Place in_chunk = Locate(chunk_row, params.chunk_count, [&](int chunk) {
    return params.chunks[chunk].tokens;
  });
  if (row >= params.batch.size) return;

  Row packed;
  if (in_chunk.segment >= 0) {
    packed = ChunkRow(params.chunks[in_chunk.segment], in_chunk.index,
                      params.chunk_tokens[chunk_row], params.batch.page_table);
  } else if (in_tree.segment >= 0) {
    packed =
        TreeRow(params, in_tree.segment, row - in_tree.index, in_tree.index);
    if (in_tree.index == 0) params.first_rows[in_tree.segment] = row;
  }
  params.batch.rows[row] = packed;
}

}  // namespace

void ApplyPlan(Queue& queue, const ApplyPlanParams& params) {
  queue.Launch(ApplyPlanKernel,
               ThreadPerItem(std::max(params.grant_count, params.reset_count)),
               params);
}

void DraftBlocks(Queue& queue, const DraftBlocksParams& params) {
  queue.Launch(DraftBlocksKernel,
               ThreadPerItem(params.streams.capacity * kBlockSize), params);
}

void PackRows(Queue& queue, const PackRowsParams& params) {
  queue.Launch(PackRowsKernel,
               ThreadPerItem(params.batch.size, sizeof(PackShared)), params);
}

}  // namespace kdtree::cuda
