// The parts of a layer of K2.6, as one rank of eight. Each is timed by itself,
// in a graph that runs it for every layer, so that its weights are cold.
#pragma once

#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct DecodeOpsOptions {
  std::vector<int> streams = {1, 8, 32, 128};
  int context = 1024;
  int layers = 61;
};

// "output" and "moe" include the sum and norm that follow them.
Results DecodeOps(Backend& backend, const DecodeOpsOptions& options);

struct PromptMoeOptions {
  std::vector<int> rows = {8192};
};

// The same "moe", for the rows of a prompt. "routed" is what it takes beyond
// the router, the shared expert and a norm of one term.
Results PromptMoe(Backend& backend, const PromptMoeOptions& options);

}  // namespace kdtree
