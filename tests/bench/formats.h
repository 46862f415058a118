#pragma once

#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct FormatsOptions {
  std::vector<int> rows = {1, 8, 32};
};

// The GB/s at which the routed experts of K2's shape are read in each format,
// on one rank of eight. Their time is that of a layer's Moe, less its time with
// every row as padding, when no routed expert runs.
Results ExpertFormats(Backend& backend, const FormatsOptions& options);

}  // namespace kdtree
