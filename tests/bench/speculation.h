// What speculation gains on K2.6, projected from one rank of eight with random
// weights and a scripted drafter; and what sampling costs.
#pragma once

#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct SpeculationOptions {
  std::vector<int> streams = {1, 8, 32, 128};
  int context = 1024;
  int layers = 61;
  int drafts = 256;  // For each figure: streams times steps.
};

// Tokens per second with each way of speculating, for the strong, the weak and
// the wrong drafter at each load. The drafter is loaded in all, so "off" also
// keeps its context, as `auto` does in a pause.
Results SpeculationGains(Backend& backend, const SpeculationOptions& options);

struct SamplingOptions {
  std::vector<int> tokens = {20480, 163840};
  int rows = 8;
};

Results SamplingTimes(Backend& backend, const SamplingOptions& options);

}  // namespace kdtree
