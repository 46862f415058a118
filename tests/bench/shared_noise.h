#pragma once

#include <filesystem>
#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct SharedNoiseOptions {
  std::filesystem::path example = "examples/tiny-kimi";
  std::vector<int> tokens = {96, 256};
  int seeds = 4;
};

// Tokens per pass of a trained model under `chain` and `tree:16`: greedy, and
// at temperature 1 without and with shared noise. Each figure starts from a
// calibration that has learned nothing.
Results SharedNoiseGains(Backend& backend, const SharedNoiseOptions& options);

}  // namespace kdtree
