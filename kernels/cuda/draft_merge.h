// What the drafter's attention leaves for each split, and the kernel that
// merges that.
#pragma once

#include <cstdint>

#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

// The splits that serve one stream.
struct SplitRange {
  int32_t first;
  int32_t count;
};

// A split's result for one query is its own softmax-weighted sum of values,
// and the base-2 logarithm of that softmax's denominator.
struct DraftPartials {
  float* values;       // [splits, kBlockSize, heads, kHeadDim].
  float* log_masses;   // [splits, kBlockSize, heads].
  SplitRange* ranges;  // By stream.
};

// `usual_splits` is about how many each stream has.
void MergeDraftSplits(Queue& queue, const DraftAttendParams& params,
                      const DraftPartials& partials, int usual_splits);

}  // namespace kdtree::cuda
