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

struct Halves {
  Batch leader;  // The later rows.
  Batch follower;
};

Halves Halve(const Batch& batch, int leading_chunks);

}  // namespace kdtree
