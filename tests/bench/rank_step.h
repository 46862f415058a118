// The product's own step, as one rank of eight with random weights. The other
// ranks are absent: nothing waits for them.
#pragma once

#include <memory>
#include <random>
#include <vector>

#include "engine/step/rank.h"
#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

// A model cut short keeps its taps, spread over the layers that remain.
RankSpec MakeSpec(int layers, const StepLimits& limits);

// Every slot owns all its pages, scattered over the pool, full of random KV.
absl::StatusOr<std::unique_ptr<Rank>> LoadRank(Backend& backend,
                                               const RankSpec& spec);

// One that this rank can embed.
int32_t RandomToken(std::mt19937& random);

// Starts the first `streams` slots from random roots, at temperature 1.
StepPlan RandomStep(int streams, int context, int budget, std::mt19937& random);

// The median time between results, with the next step always queued. It leaves
// out the first kWarmUpSteps.
inline constexpr int kWarmUpSteps = 4;
absl::StatusOr<double> TimeSteps(Rank& rank, StepPlan plan, int steps);

// The mean over layers, in the last step.
absl::StatusOr<double> DistinctExperts(Backend& backend, const Rank& rank,
                                       int visits);

struct RankStepOptions {
  std::vector<int> streams = {1, 8, 32, 128};
  int context = 1024;
  int budget = 0;  // Tree nodes for each stream; with any, the drafter runs.
  int layers = 61;
  int steps = 30;
  bool fp8 = false;  // As K2-Instruct.
};

Results RankStep(Backend& backend, const RankStepOptions& options);

// The same for all of Moonlight, which has neither a drafter nor other ranks.
Results MoonlightStep(Backend& backend, const RankStepOptions& options);

struct PrefillOptions {
  std::vector<int> tokens = {1024, 8192};
  int chunk = 4096;
  int layers = 61;
};

Results Prefill(Backend& backend, const PrefillOptions& options);

}  // namespace kdtree
