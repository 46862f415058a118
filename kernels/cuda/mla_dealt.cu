#include <algorithm>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla_dealt.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = kLatentDim / 4;

// `row` as a rank sees it that numbers only the positions it holds. It is a
// node of a tree, whose other rows are its copies.
__device__ Row LocalRow(const Row& row, const KvShare& share, int copy) {
  if (row.is_padding() || share.CountBefore(row.position + 1) == 0) return {};
  Row local = {.token = row.token,
               .position = share.CountBefore(row.position + 1) - 1,
               .slot = row.slot,
               // Only its distance from `index` counts: paths start there.
               .cell = share.Place(row.cell) - row.index + copy,
               .stream = 0,
               .index = copy,
               .segment_rows = share.ranks};
  const int root = row.position - row.depth;
  for (int depth = 1; depth <= row.depth; ++depth) {
    if (share.Owns(root + depth)) local.path[++local.depth] = row.path[depth];
  }
  return local;
}

// A block has a row, and a thread one copy of it.
__global__ void LocalRowsKernel(const Row* rows, KvShare share,
                                DealtScratch scratch) {
  AwaitPreviousKernel();
  const int first = blockIdx.x * share.ranks;
  scratch.rows[first + threadIdx.x] =
      LocalRow(rows[blockIdx.x], share, threadIdx.x);
  if (threadIdx.x == 0) scratch.ranges[blockIdx.x] = {first, share.ranks};
}

// In these two, a block has one head of one row, from one rank.
Grid BlockPerHead(const MlaAttendParams& p) {
  return {.blocks = dim3(p.heads, p.batch.size, p.cache.share.ranks),
          .threads = kThreads};
}

__device__ int IndexByRank() {
  return (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
}

__device__ int IndexByRow() {
  return (blockIdx.y * gridDim.z + blockIdx.z) * gridDim.x + blockIdx.x;
}

__global__ void ArrangeQueriesKernel(DealtScratch scratch) {
  AwaitPreviousKernel();
  const int column = threadIdx.x * 8;
  if (column >= kMlaCellDim) return;
  Store(scratch.queries + IndexByRow() * kMlaCellDim + column,
        Load<uint4>(scratch.gathered + IndexByRank() * kMlaCellDim + column));
}

__global__ void UnpackResultsKernel(DealtScratch scratch, Partials partials) {
  AwaitPreviousKernel();
  const FoldedHead& head = scratch.received[IndexByRank()];
  const int column = threadIdx.x * 4;
  Store(partials.latents + IndexByRow() * kLatentDim + column,
        Load<uint2>(head.latent + column));
  if (threadIdx.x == 0) partials.states[IndexByRow()] = head.state;
}

Batch LocalBatch(const Batch& batch, const KvShare& share,
                 const DealtScratch& scratch) {
  return {.rows = scratch.rows,
          .size = batch.size * share.ranks,
          .tree_rows = batch.tree_rows * share.ranks,
          .page_table = batch.page_table};
}

MlaAttendParams RoundFrom(int first, MlaAttendParams p) {
  const int64_t heads = int64_t{first} * p.heads;
  p.queries =
      reinterpret_cast<const Real*>(AsBf16(p.queries) + heads * kMlaCellDim);
  p.out = reinterpret_cast<Real*>(AsBf16(p.out) + heads * kHeadDim);
  p.batch.rows += first;
  p.batch.size = std::min(p.batch.size - first, kRoundRows);
  p.batch.tree_rows = std::clamp(p.batch.tree_rows - first, 0, p.batch.size);
  return p;
}

}  // namespace

int DealtScratch::LocalRows(const OpLimits& limits) {
  if (limits.kv_ranks == 1) return 0;
  return std::min(limits.rows, kRoundRows) * limits.kv_ranks;
}

void PlanDealt(Queue& queue, const Batch& batch, const KvShare& share,
               const AttentionPlan& plan, const DealtScratch& scratch) {
  if (batch.size > kRoundRows) return;  // Each round makes its own.
  queue.Launch(LocalRowsKernel,
               {.blocks = dim3(batch.size), .threads = share.ranks}, batch.rows,
               share, scratch);
  PlanAttention(queue, LocalBatch(batch, share, scratch), plan);
}

void AttendDealt(Queue& queue, GpuCollective& collective,
                 const MlaAttendParams& params, const AttentionPlan& plan,
                 const Partials& partials, const DealtScratch& scratch) {
  const KvShare& share = params.cache.share;
  for (int first = 0; first < params.batch.size; first += kRoundRows) {
    const MlaAttendParams round = RoundFrom(first, params);
    const size_t heads = size_t{1} * round.batch.size * round.heads;
    if (params.batch.size > kRoundRows)
      PlanDealt(queue, round.batch, share, plan, scratch);

    collective.AllGather(round.queries, scratch.gathered,
                         heads * kMlaCellDim * sizeof(Bf16));
    queue.Launch(ArrangeQueriesKernel, BlockPerHead(round), scratch);
    MlaAttendParams local = round;
    local.queries = reinterpret_cast<const Real*>(scratch.queries);
    local.batch = LocalBatch(round.batch, share, scratch);
    AttendSpans(queue, local, plan, partials);
    FoldSpans(queue, local, plan, partials, scratch.sent);

    collective.AllToAll(scratch.sent, scratch.received,
                        heads * sizeof(FoldedHead));
    queue.Launch(UnpackResultsKernel, BlockPerHead(round), scratch, partials);
    MergeSpans(queue, round, {.ranges = scratch.ranges}, partials);
  }
}

}  // namespace kdtree::cuda
