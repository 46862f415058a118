// Absorbed attention over a cache that is dealt out over the ranks.
//
// The ranks gather each other's queries, attend with all of them over their own
// tokens, and send each result back to the rank that asked, which merges them
// in rank order. To the kernels of mla.h, a rank's own tokens look like a whole
// context, and the ranks' queries for one row like the rows of a tree. So they
// share one pass over the cache, and a row's bits still depend on it alone.
#pragma once

#include "kernels/arena.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/mla.h"
#include "kernels/limits.h"

namespace kdtree::cuda {

// A larger batch takes several rounds, which bounds the memory.
inline constexpr int kRoundRows = kSameBitsRows;

// Of a round. A local row is one rank's queries for one row of the batch.
struct DealtScratch {
  // The most local rows, or 0 if the cache is whole.
  static int LocalRows(const OpLimits& limits);

  // These last from PlanDealt on.
  Row* rows = nullptr;             // [rows, ranks].
  PartialRange* ranges = nullptr;  // By row: one partial result for each rank.

  Bf16* gathered = nullptr;        // [ranks, rows, heads, kMlaCellDim].
  Bf16* queries = nullptr;         // [rows, ranks, heads, kMlaCellDim].
  FoldedHead* sent = nullptr;      // [ranks, rows, heads].
  FoldedHead* received = nullptr;  // The same.
};

void PlanDealt(Queue& queue, const Batch& batch, const KvShare& share,
               const AttentionPlan& plan, const DealtScratch& scratch);

void AttendDealt(Queue& queue, GpuCollective& collective,
                 const MlaAttendParams& params, const AttentionPlan& plan,
                 const Partials& partials, const DealtScratch& scratch);

}  // namespace kdtree::cuda
