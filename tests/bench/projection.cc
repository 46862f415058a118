#include "tests/bench/projection.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/status.h"
#include "engine/schedule/budget.h"
#include "kernels/tree.h"

namespace kdtree {
namespace {

constexpr int kRanks = 256;
constexpr int kKinds = 32;
constexpr double kExponentSpread = 0.5;
constexpr double kLostShare = 0.4;

// The share of a chain that is accepted, by depth from 0.
constexpr double kStrongSurvival[] = {1,    0.89, 0.75, 0.57,
                                      0.49, 0.41, 0.34, 0.28};
constexpr double kWeakHitRate = 0.64;

std::vector<double> Zipf(double exponent) {
  std::vector<double> odds(kRanks);
  for (int rank = 0; rank < kRanks; ++rank)
    odds[rank] = std::pow(rank + 1, -exponent);
  const double total = std::reduce(odds.begin(), odds.end());
  for (double& each : odds) each /= total;
  return odds;
}

// Distributions whose first choice is right, on average, at `hit_rate`.
std::vector<std::vector<double>> KindsThatHit(double hit_rate) {
  std::vector<std::vector<double>> kinds(kKinds);
  double low = 0.1;
  double high = 20;
  for (int round = 0; round < 14; ++round) {
    const double median = std::sqrt(low * high);
    std::mt19937 random(1);
    std::lognormal_distribution<double> exponent(std::log(median),
                                                 kExponentSpread);
    double hits = 0;
    for (auto& odds : kinds) hits += (odds = Zipf(exponent(random)))[0];
    (hits < hit_rate * kKinds ? low : high) = median;
  }
  return kinds;
}

StepPlan PlanStep(const StepLimits& limits, const ProjectionLoad& load,
                  std::mt19937& random) {
  StepPlan plan;
  for (int slot = 0; slot < load.streams; ++slot) {
    plan.resets.push_back(
        {slot,
         {load.context, static_cast<int32_t>(random() % load.vocab_size)}});
    plan.streams.push_back({.slot = slot, .sampling = {.temperature = 0}});
    ChooseTree(load.speculation, kMaxTreeDepth, plan.streams.back());
  }
  if (load.speculation.kind != Speculation::Kind::kAuto)
    ShrinkTrees(plan.streams, limits.tree_rows);
  return plan;
}

}  // namespace

ScriptedDrafter::ScriptedDrafter(Quality quality, int vocab_size)
    : wrong_(quality == Quality::kWrong), vocab_size_(vocab_size) {
  for (int d = 0; d < kMaxTreeDepth; ++d) {
    kinds_[d] = KindsThatHit(quality == Quality::kWeak
                                 ? kWeakHitRate
                                 : kStrongSurvival[d + 1] / kStrongSurvival[d]);
  }
}

Candidates ScriptedDrafter::Draft(const Future& future) {
  std::uniform_real_distribution<double> uniform;
  Candidates candidates;
  bool lost = wrong_;
  for (int d = 0; d < kMaxTreeDepth; ++d) {
    const Odds& odds = kinds_[d][random_() % kKinds];
    const auto offset =
        static_cast<int>(1 + random_() % (vocab_size_ - kPoolSize));
    double left = uniform(random_);
    int right = kRanks;
    for (int rank = 0; rank < kPoolSize; ++rank) {
      if (!lost && left >= 0 && left < odds[rank]) right = rank;
      left -= odds[rank];
      candidates.at[d][rank] = {
          .token = rank == right ? future[d]
                                 : (future[d] + offset + rank) % vocab_size_,
          .logprob = static_cast<float>(std::log(odds[rank]))};
    }
    if (uniform(random_) < kLostShare && right > 0) lost = true;
  }
  return candidates;
}

absl::StatusOr<Projection> Project(StepRunner& runner, const StepLimits& limits,
                                   Speculator& speculator,
                                   const ProjectionLoad& load) {
  std::mt19937 random(1);
  double tokens = 0;
  double seconds = 0;
  double rows = 0;
  double drafted = 0;
  for (int step = 0; step <= load.steps; ++step) {
    if (step < load.steps) {
      StepPlan plan = PlanStep(limits, load, random);
      speculator.Shape(plan);
      runner.Launch(plan);
      rows += plan.TreeRows();
      if (plan.Budgets() > 0) ++drafted;
    }
    if (step == 0) continue;
    ASSIGN_OR_RETURN(const StepResult result, runner.Collect());
    speculator.Observe(result, runner.drafts(), runner.step_seconds());
    for (const auto run : result) tokens += static_cast<double>(run.size());
    seconds += runner.step_seconds();
  }
  return Projection{.tokens_per_second = tokens / seconds,
                    .step_seconds = seconds / load.steps,
                    .rows_per_stream = rows / load.steps / load.streams,
                    .drafted_share = drafted / load.steps};
}

double TokensPerPass(ScriptedDrafter drafter, const StepLimits& limits,
                     const ProjectionLoad& load) {
  std::mt19937 random(1);
  const Stream stream = PlanStep(limits, load, random).streams.front();
  const int passes = load.steps * load.streams;
  double tokens = 0;
  for (int pass = 0; pass < passes; ++pass) {
    Tree tree;
    for (int row = 0; row < kMaxTreeRows; ++row) ClearTreeRow(tree, row);
    TreeWorkspace workspace;
    GrowTree(stream, /*root_token=*/0, drafter.Draft(Future{}), kMaxTreeDepth,
             workspace, tree);
    Acceptance acceptance;
    WalkTree(
        tree, [](int /*row*/) { return 0; }, acceptance);
    tokens += acceptance.commit_len;
  }
  return tokens / passes;
}

}  // namespace kdtree
