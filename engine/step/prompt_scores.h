#pragma once

#include "engine/step/layout.h"
#include "engine/step/plan.h"
#include "kernels/backend.h"

namespace kdtree {

// Enqueues the writing to `out` of each of the plan's scored_tokens, with its
// log-probability and the likeliest tokens in its place. Collective.
//
// That is sampling with a mask that allows one token. It borrows the memory of
// the tree rows, as many rows at a time as that holds, so a prompt of any
// length needs no more. REQUIRES: the model has just run.
void ScorePrompts(Backend& backend, const Layout& layout, int tree_rows,
                  const StepPlan& plan, Choice* out);

}  // namespace kdtree
