#include "tests/bench/rank_step.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "engine/step/rank.h"
#include "tests/bench/k26.h"
#include "tests/bench/moonlight.h"

namespace kdtree {

RankSpec MakeSpec(int layers, const StepLimits& limits) {
  RankSpec spec = {
      .target = K26Target(), .shard = kRankOfEight, .limits = limits};
  if (limits.tree_budget > 0) {
    spec.draft = K26Drafter();
    for (int& tap : spec.draft->target_layer_ids)
      tap = tap * layers / spec.target.num_hidden_layers;
  }
  spec.target.num_hidden_layers = layers;
  return spec;
}

absl::StatusOr<std::unique_ptr<Rank>> LoadRank(Backend& backend,
                                               const RankSpec& spec) {
  const StepLimits& limits = spec.limits;
  const std::vector<int32_t> pages =
      ScatteredPages(limits.slots * limits.pages_per_slot);
  ASSIGN_OR_RETURN(
      auto rank, Rank::Load(backend, spec, {}, static_cast<int>(pages.size())));
  const RequestState& state = rank->state();
  backend.Copy(state.page_table.pages, pages.data(),
               pages.size() * sizeof(int32_t));
  for (const KvPool& pool : {state.target_kv, state.draft_kv}) {
    FillNoise(backend, pool.data,
              pool.Offset(pool.layers, 0) * backend.real_size());
  }
  return rank;
}

int32_t RandomToken(std::mt19937& random) {
  return static_cast<int32_t>(random() % SliceTokens());
}

absl::StatusOr<double> DistinctExperts(Backend& backend, const Rank& rank,
                                       int visits) {
  std::vector<Route> routes(visits);
  double sum = 0;
  int layers = 0;
  for (const Route* layer : rank.workspace().activations.routes) {
    if (layer == nullptr) continue;
    backend.Copy(routes.data(), layer, routes.size() * sizeof(Route));
    RETURN_IF_ERROR(backend.Finish());
    std::set<int> experts;
    for (const Route& route : routes) experts.insert(route.expert);
    experts.erase(-1);
    sum += static_cast<double>(experts.size());
    ++layers;
  }
  return sum / layers;
}

namespace {

// What a step cannot avoid reading, over the rate of a long read on an H200.
absl::StatusOr<double> FloorSeconds(const Backend& backend,
                                    const RankSpec& spec, double experts,
                                    int64_t tokens) {
  const TargetConfig& model = spec.target;
  ASSIGN_OR_RETURN(const RankMemory memory, Rank::Measure(backend, spec));
  const auto expert = static_cast<double>(backend.ExpertBytes(
      {.hidden = model.hidden_size,
       .width = spec.shard.Of(model.moe_intermediate_size).count,
       .format = model.quantization.format()}));
  const double idle_experts =
      (model.n_routed_experts - experts) *
      (model.num_hidden_layers - model.first_k_dense_replace);
  // The embedding is not read, and a drafter reads the LM head a second time.
  const double table =
      2.0 * spec.shard.Of(model.vocab_size).count * model.hidden_size;
  const double weights = static_cast<double>(memory.weights + memory.drafter) -
                         idle_experts * expert - (spec.draft ? 0 : table);
  return (weights + static_cast<double>(tokens * memory.page) / kPageTokens) /
         kH200BytesPerSecond;
}

}  // namespace

StepPlan RandomStep(int streams, int context, int budget,
                    std::mt19937& random) {
  StepPlan plan;
  for (int slot = 0; slot < streams; ++slot) {
    plan.resets.push_back(
        {slot, {.position = context, .token = RandomToken(random)}});
    plan.streams.push_back({.slot = slot,
                            .budget = budget,
                            .width = budget,
                            .sampling = {.seed = random()}});
  }
  return plan;
}

absl::StatusOr<double> TimeSteps(Rank& rank, StepPlan plan, int steps) {
  std::vector<double> seconds;
  rank.Launch(plan);
  plan.resets.clear();
  Stopwatch stopwatch;
  for (int step = 1; step <= kWarmUpSteps + steps; ++step) {
    if (step < kWarmUpSteps + steps) rank.Launch(plan);
    ASSIGN_OR_RETURN(const StepResult result, rank.Collect());
    if (const double lap = stopwatch.Lap(); step > kWarmUpSteps)
      seconds.push_back(lap);
    if (!std::isfinite(result[0][0].chosen.logprob))
      return absl::InternalError("the logits are not finite");
  }
  return Median(seconds);
}

namespace {

StepLimits LimitsFor(const RankStepOptions& options) {
  const int slots = std::ranges::max(options.streams);
  const int growth =
      (kWarmUpSteps + options.steps) * std::min(options.budget + 1, kBlockSize);
  return {.slots = slots,
          .tree_budget = options.budget,
          .tree_rows = slots * (options.budget + 1),
          .chunk_tokens = 1,
          .pages_per_slot = CeilDiv(options.context + growth, kPageTokens)};
}

Results TimeEachBatch(Backend& backend, const RankSpec& spec,
                      const RankStepOptions& options) {
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));

  std::vector<Figures> results;
  std::mt19937 random(1);
  for (const int streams : options.streams) {
    const StepPlan plan =
        RandomStep(streams, options.context, options.budget, random);
    ASSIGN_OR_RETURN(const double seconds,
                     TimeSteps(*rank, plan, options.steps));
    ASSIGN_OR_RETURN(const double experts,
                     DistinctExperts(backend, *rank,
                                     streams * (options.budget + 1) *
                                         spec.target.num_experts_per_tok));
    ASSIGN_OR_RETURN(const double floor,
                     FloorSeconds(backend, spec, experts,
                                  int64_t{streams} * options.context));
    results.push_back({{"streams", streams},
                       {"experts", experts},
                       {"step_ms", seconds * 1e3},
                       {"floor_ms", floor * 1e3}});
  }
  return results;
}

}  // namespace

Results RankStep(Backend& backend, const RankStepOptions& options) {
  RankSpec spec = MakeSpec(options.layers, LimitsFor(options));
  if (options.fp8) spec.target.quantization = Quantization(Format::kFp8);
  return TimeEachBatch(backend, spec, options);
}

Results MoonlightStep(Backend& backend, const RankStepOptions& options) {
  return TimeEachBatch(
      backend, {.target = MoonlightTarget(), .limits = LimitsFor(options)},
      options);
}

Results Prefill(Backend& backend, const PrefillOptions& options) {
  const RankSpec spec = MakeSpec(
      options.layers, {.slots = 1,
                       .tree_rows = 1,
                       .chunk_tokens = options.chunk,
                       .pages_per_slot = CeilDiv(
                           std::ranges::max(options.tokens), kPageTokens)});
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));

  std::vector<Figures> results;
  std::mt19937 random(1);
  RETURN_IF_ERROR(backend.Finish());
  const auto time_prompt = [&](int tokens) -> absl::StatusOr<double> {
    Stopwatch stopwatch;
    for (int position = 0; position < tokens; position += options.chunk) {
      StepPlan plan = {
          .chunks = {{.position = position,
                      .tokens = std::min(options.chunk, tokens - position)}}};
      std::generate_n(std::back_inserter(plan.chunk_tokens),
                      plan.chunks[0].tokens,
                      [&] { return RandomToken(random); });
      rank->Launch(plan);
      if (position > 0) RETURN_IF_ERROR(rank->Collect().status());
    }
    RETURN_IF_ERROR(rank->Collect().status());
    return stopwatch.Lap();
  };
  for (const int tokens : options.tokens) {
    // cuBLAS loads a kernel when a shape first needs it.
    RETURN_IF_ERROR(time_prompt(std::min(tokens, options.chunk)).status());
    ASSIGN_OR_RETURN(const double seconds, time_prompt(tokens));
    results.push_back({{"tokens", tokens},
                       {"ms", seconds * 1e3},
                       {"tokens_per_s", tokens / seconds}});
  }
  return results;
}

}  // namespace kdtree
