// A step whose sums over the ranks are slow runs as two halves, which take
// turns: one computes while the other's sum crosses the links.
#pragma once

#include "engine/step/plan.h"

namespace kdtree {

// Puts the chunks of `plan` in the order of their rows, and returns how many of
// them, counted from the end, are the half that leads. That is none unless
// `halve`, or if a half would have kSameBitsRows rows or fewer.
//
// The trees are in the half that follows, since a stream may need its own last
// chunk. One chunk may become two, of which the earlier leads. Each half ends
// with its longest chunks, as Batch::chunks prefers.
int ArrangeChunks(StepPlan& plan, bool halve);

// Over a cache that is dealt out, both halves would gather the context of the
// chunk that is cut. Returns how many rows' sums send as much as that second
// gather: so many fewer are hidden.
int RowsLostToGather(const StepPlan& plan, const KvPool& cache, int hidden);

struct Halves {
  Batch leader;  // The later rows.
  Batch follower;
};

Halves Halve(const Batch& batch, int leading_chunks);

}  // namespace kdtree
