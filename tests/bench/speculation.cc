#include "tests/bench/speculation.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>

#include "engine/schedule/budget.h"
#include "engine/schedule/warm_up.h"
#include "engine/step/rank.h"
#include "kernels/noise.h"
#include "tests/bench/k26.h"
#include "tests/bench/projection.h"
#include "tests/bench/rank_step.h"
#include "tests/bench/scripted_rank.h"

namespace kdtree {
namespace {

using Kind = Speculation::Kind;
using Quality = ScriptedDrafter::Quality;

constexpr int kMinSteps = 4;
// A fixed way's steps all take about as long, so few are enough to time it.
constexpr int kTimedRows = 16;
constexpr int kMinTimedSteps = 2;

// What `auto` is given to learn a drafter, and then each further load.
constexpr int kLearningDrafts = 512;
constexpr int kSettlingSteps = 3;

constexpr std::pair<const char*, Speculation> kFixedWays[] = {
    {"off_tok_s", {}},
    {"chain_tok_s", {Kind::kChain}},
    {"tree7_tok_s", {Kind::kTree, 7}},
    {"tree16_tok_s", {Kind::kTree, 16}}};

// Gives every slot its own pages again, after MeasureCosts.
absl::Status GrantPages(Rank& rank, const StepLimits& limits) {
  StepPlan plan;
  for (int page = 0; page < limits.slots * limits.pages_per_slot; ++page) {
    plan.grants.push_back({page % limits.slots, page / limits.slots, page});
  }
  rank.Launch(plan);
  return rank.Collect().status();
}

// One scripted drafter, and an `auto` that serves with it at load after load.
class Trial {
 public:
  Trial(ScriptedRank& rank, const StepLimits& limits,
        const StepLimits& auto_limits, const CostTable& table, Quality quality)
      : rank_(rank),
        limits_(limits),
        drafter_(quality, SliceTokens()),
        auto_(auto_limits, {.costs = StepCosts(table)}) {}

  // Fails if the device's trees accept other tokens than the host's would.
  absl::StatusOr<double> FixedStepSeconds(ProjectionLoad load) {
    load.steps = std::max(kTimedRows / load.streams, kMinTimedSteps);
    Speculator fixed(limits_, {});
    ASSIGN_OR_RETURN(const Projection run, Run(fixed, load));
    const double tokens = run.tokens_per_second * run.step_seconds;
    if (std::abs(tokens - load.streams * TokensPerPass(load)) > 1e-6)
      return absl::InternalError("the device did not follow the script");
    return run.step_seconds;
  }

  double TokensPerPass(const ProjectionLoad& load) const {
    return kdtree::TokensPerPass(drafter_, limits_, load);
  }

  absl::StatusOr<Projection> Auto(ProjectionLoad load) {
    load.speculation = {Kind::kAuto};
    ProjectionLoad lesson = load;
    lesson.steps =
        kSettlingSteps + std::max(kLearningDrafts - drafts_, 0) / load.streams;
    drafts_ += (lesson.steps + load.steps) * load.streams;
    RETURN_IF_ERROR(Run(auto_, lesson).status());
    return Run(auto_, load);
  }

 private:
  // Every run meets the same drafts, so that few are enough to compare them.
  absl::StatusOr<Projection> Run(Speculator& speculator,
                                 const ProjectionLoad& load) {
    rank_.set_drafter(drafter_);
    return Project(rank_, limits_, speculator, load);
  }

  ScriptedRank& rank_;
  StepLimits limits_;
  ScriptedDrafter drafter_;
  Speculator auto_;
  int drafts_ = 0;
};

// Adds a line for each of `trials`.
absl::Status Compare(std::span<Trial> trials, ProjectionLoad load,
                     std::vector<Figures>& results) {
  std::vector<double> step_seconds;
  for (const auto& [name, way] : kFixedWays) {
    load.speculation = way;
    ASSIGN_OR_RETURN(step_seconds.emplace_back(),
                     trials.front().FixedStepSeconds(load));
  }
  for (Trial& trial : trials) {
    load.speculation = {Kind::kChain};
    Figures& figures = results.emplace_back(
        Figures{{"streams", load.streams},
                {"chain_tokens_per_pass", trial.TokensPerPass(load)}});
    double best = 0;
    for (size_t i = 0; i < step_seconds.size(); ++i) {
      load.speculation = kFixedWays[i].second;
      const double rate =
          load.streams * trial.TokensPerPass(load) / step_seconds[i];
      figures.emplace_back(kFixedWays[i].first, rate);
      best = std::max(best, rate);
    }
    ASSIGN_OR_RETURN(const Projection chosen, trial.Auto(load));
    figures.insert(figures.end(),
                   {{"auto_tok_s", chosen.tokens_per_second},
                    {"auto_rows", chosen.rows_per_stream},
                    {"auto_over_best", chosen.tokens_per_second / best}});
  }
  return absl::OkStatus();
}

}  // namespace

Results SpeculationGains(Backend& backend, const SpeculationOptions& options) {
  const int slots = std::ranges::max(options.streams);
  const StepLimits limits = {
      .slots = slots,
      .tree_budget = kAutoBudget,
      .tree_rows = TreeRows({Kind::kTree, kAutoBudget}, slots),
      .chunk_tokens = kPageTokens,
      .pages_per_slot = CeilDiv(options.context + kBlockSize, kPageTokens)};
  ASSIGN_OR_RETURN(const auto rank,
                   LoadRank(backend, MakeSpec(options.layers, limits)));
  IdleRunner idle = {*rank, limits, slots * limits.pages_per_slot,
                     SliceTokens()};
  idle.limits.tree_rows = TreeRows({Kind::kAuto}, slots);
  ASSIGN_OR_RETURN(const CostTable table, MeasureCosts(idle));
  RETURN_IF_ERROR(GrantPages(*rank, limits));
  ASSIGN_OR_RETURN(const auto scripted,
                   ScriptedRank::Make(backend, *rank, *rank, slots));
  Trial trials[] = {{*scripted, limits, idle.limits, table, Quality::kStrong},
                    {*scripted, limits, idle.limits, table, Quality::kWeak},
                    {*scripted, limits, idle.limits, table, Quality::kWrong}};

  // Large steps come first, as they teach `auto` in the least time.
  std::vector<int> loads = options.streams;
  std::ranges::sort(loads, std::greater());
  std::vector<Figures> results;
  for (const int streams : loads) {
    RETURN_IF_ERROR(
        Compare(trials,
                {.streams = streams,
                 .context = options.context,
                 .vocab_size = SliceTokens(),
                 .steps = std::max(options.drafts / streams, kMinSteps)},
                results));
  }
  return results;
}

Results SamplingTimes(Backend& backend, const SamplingOptions& options) {
  const int rows = options.rows;
  const int most = std::ranges::max(options.tokens);
  RETURN_IF_ERROR(backend.Reserve({.rows = rows,
                                   .tree_rows = rows,
                                   .streams = 1,
                                   .context = 1,
                                   .vocabulary = most}));
  DeviceArrays arrays(backend);
  std::vector<float> logits(size_t{1} * rows * most);
  for (size_t i = 0; i < logits.size(); ++i)
    logits[i] = 1.5F * Gumbel(/*seed=*/1, 0, static_cast<int>(i));
  SampleParams params = {.batch = {.size = rows, .tree_rows = rows},
                         .streams = {.capacity = 1}};
  ASSIGN_OR_RETURN(params.logits.data, arrays.Holding(logits));
  ASSIGN_OR_RETURN(params.batch.rows, arrays.Holding(std::vector<Row>(
                                          rows, {.token = 0, .stream = 0})));
  ASSIGN_OR_RETURN(params.streams.count, arrays.Holding<int32_t>({1}));
  ASSIGN_OR_RETURN(params.choices, arrays.Empty<Choice>(rows));
  ASSIGN_OR_RETURN(params.states.data,
                   arrays.Holding(std::vector<TokenState>(most)));

  std::vector<Figures> results;
  for (const int tokens : options.tokens) {
    params.logits.tokens = params.states.tokens = tokens;
    Figures& figures = results.emplace_back(Figures{{"tokens", tokens}});
    for (const auto& [name, stream] :
         {std::pair("greedy_us", Stream{.sampling = {.temperature = 0}}),
          {"temperature_us", {}},
          {"top_p_us", {.sampling = {.top_p = 0.95F}}},
          {"and_penalties_us",
           {.sampling = {.top_p = 0.95F}, .adjusted = true}}}) {
      ASSIGN_OR_RETURN(params.streams.items, arrays.Holding<Stream>({stream}));
      ASSIGN_OR_RETURN(const double seconds, TimeInGraph(backend, 20, [&](int) {
                         backend.Sample(params);
                       }));
      figures.emplace_back(name, 1e6 * seconds);
    }
  }
  return results;
}

}  // namespace kdtree
