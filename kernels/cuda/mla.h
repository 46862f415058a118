// Multi-head latent attention in absorbed form, split along the context.
//
// A row's bits must not depend on how it is split. So its context is divided
// into spans, whose ends are at fixed positions. Each span is attended on its
// own, a tile of 32 tokens at a time, and the spans' results are added kFanIn
// neighbors at a time, over and over. They are brought to a common scale by
// powers of two alone, which is exact. So it does not matter whether
// AttendSpans does the first level of that sum or leaves it to MergeSpans. Its
// terms and its results are rounded to BF16, as either may be a partial result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

// What the two dense products of MlaProject leave for the rest of it.
struct MlaProjections {
  const float* down = nullptr;  // [batch.size, weights.down.rows].
  // [batch.size, query_rank / 4], of the query's latent if there is one.
  const float* squares = nullptr;
  // [batch.size, heads, kQueryDim], not yet divided by the RMS of that latent.
  const Bf16* queries = nullptr;
};

void AbsorbAndCache(Queue& queue, const MlaProjectParams& params,
                    const MlaProjections& projections);

inline constexpr int kTileTokens = kPageTokens;
inline constexpr int kFanIn = 4;
inline constexpr int kItemRows = 8;
inline constexpr int kMostRowPartials = 320;

// Some rows of one segment, over one piece of their context: a span or kFanIn
// spans. Each row leaves a partial result.
struct alignas(16) AttentionItem {
  int32_t row = 0;
  int32_t rows = 0;  // Up to kItemRows, or half that with several spans.
  int32_t partial = 0;
  int32_t partial_stride = 0;  // From one row's to the next.
  int32_t slot = 0;
  int32_t begin = 0;  // A multiple of kTileTokens.
  int32_t end = 0;
  int32_t span_tokens = 0;    // A power of two.
  int32_t paged_end = 0;      // From here on, positions lie on `row`'s path.
  int32_t first_row_end = 0;  // Row i sees nothing from here plus i.
  // The tiles of its block's list, before it and with it.
  uint32_t tiles_before = 0;
  uint32_t tiles_after = UINT32_MAX;

  KDTREE_PORTABLE int tiles() const {
    return CeilDiv(end - begin, kTileTokens);
  }
};

// Where a row's partial results lie.
struct alignas(16) PartialRange {
  int32_t first = 0;
  int32_t count = 0;
  bool single_spans = false;
};

// A batch's attention, divided into a list of items for each block.
struct AttentionPlan {
  static constexpr int kMostBlocks = 512;

  // [list_room()], in equal parts. An item of no rows ends each.
  AttentionItem* lists = nullptr;
  PartialRange* ranges = nullptr;  // By row.
  int capacity = 0;                // Of partial results; at least the rows.
  // [capacity] each, and used only while planning.
  AttentionItem* items = nullptr;
  int32_t* order = nullptr;

  KDTREE_PORTABLE int list_room() const { return 2 * (capacity + kMostBlocks); }
};

// A partial result weighs each token by 2^(score - max), with scores in base 2,
// and `sum` is of those weights. In Partials, `max` is only some integer near
// the largest score.
struct alignas(8) SoftmaxState {
  float max = 0;
  float sum = 0;
};

struct Partials {
  // [capacity, heads, kLatentDim], not normalized, in the order of PartialDim.
  Bf16* latents = nullptr;
  SoftmaxState* states = nullptr;  // [capacity, heads].
};

// Which dimension a partial latent has at `index`. Every eight are those that
// one thread holds, which depends on the cache's format.
KDTREE_PORTABLE inline int PartialDim(KvFormat format, unsigned index) {
  const int thread = index % 64 / 8;
  const int nth = index % 8;
  return index / 64 * 64 + (format == KvFormat::kFp8
                                ? 2 * thread + nth % 2 + nth / 2 * 16
                                : thread + nth * 8);
}

// The sum of one head's partial results, in the form in which it crosses a
// link.
struct alignas(16) FoldedHead {
  Bf16 latent[kLatentDim];  // As in Partials.
  SoftmaxState state;
};

int PartialCapacity(int rows, int tree_rows, int context);

inline int AttendBlocks(const Gpu& gpu) {
  return std::min(gpu.multiprocessors, int{AttentionPlan::kMostBlocks});
}

void PlanAttention(Queue& queue, const Batch& batch, const AttentionPlan& plan);
void AttendSpans(Queue& queue, const MlaAttendParams& params,
                 const AttentionPlan& plan, const Partials& partials);

// Merges each row's partial results, and applies value_up.
void MergeSpans(Queue& queue, const MlaAttendParams& params,
                const AttentionPlan& plan, const Partials& partials);

// Merges them into one, for a batch of local rows (mla_dealt.h). `out` is by
// rank, row and head.
void FoldSpans(Queue& queue, const MlaAttendParams& params,
               const AttentionPlan& plan, const Partials& partials,
               FoldedHead* out);

}  // namespace kdtree::cuda
