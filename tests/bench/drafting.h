#pragma once

#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct DraftingOptions {
  std::vector<int> streams = {1, 8, 32};
  int context = 1024;
  bool fp8 = false;
};

// Times all that a step of eight rows a stream does besides the model's own
// pass, at K2.6's shapes: the draft; and building and pruning the trees,
// sampling with top-p, the drafter's context, accepting and compacting.
Results DraftingTimes(Backend& backend, const DraftingOptions& options);

}  // namespace kdtree
