#pragma once

#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct AttentionOptions {
  int streams = 1;
  std::vector<int> contexts = {1024, 8192, 131072};
  int rows = 1;  // Of each stream's tree, which is a chain.
  bool fp8 = false;
  bool dealt = false;  // Needs a simulated link.
};

// Times MlaAttend for one rank's eight heads, on a cache that is not in L2. The
// op includes merging the splits and projecting to values.
Results Attention(Backend& backend, const AttentionOptions& options);

}  // namespace kdtree
