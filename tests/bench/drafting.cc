#include "tests/bench/drafting.h"

#include <algorithm>

#include "engine/schedule/budget.h"
#include "engine/step/stages.h"
#include "tests/bench/k26.h"
#include "tests/bench/rank_step.h"

namespace kdtree {
namespace {

constexpr int kCalls = 2;

// Room for all the tokens that the timed steps accept.
constexpr int kGrowth = 64 * kBlockSize;

// At this temperature the noise chooses the model's token, and the drafter goes
// by the noise too. So most nodes are accepted, and have KV to be moved.
StepPlan PlanStep(int streams, int context) {
  StepPlan plan = {.pruning = {.nodes = streams * kMaxTreeDepth}};
  for (int slot = 0; slot < streams; ++slot) {
    Stream stream = {.slot = slot,
                     .budget = kAutoBudget,
                     .width = kAutoBudget,
                     .sampling = {.temperature = 1000,
                                  .top_p = 0.95F,
                                  .seed = static_cast<uint64_t>(slot)},
                     .calibrated = true};
    std::ranges::fill(stream.calibration,
                      Calibration{.logprob_gain = 0.1F, .noise_gain = 100});
    plan.streams.push_back(stream);
    plan.resets.push_back({slot, {.position = context}});
  }
  return plan;
}

absl::StatusOr<Figures> TimeStreams(Backend& backend, Rank& rank,
                                    const RankSpec& spec, int streams,
                                    int context) {
  rank.Launch(PlanStep(streams, context));
  RETURN_IF_ERROR(rank.Collect().status());

  // Of the model, only the embedding and the LM head remain to be taken off.
  Layout hollow = rank.layout();
  hollow.kimi.layers.clear();
  const Stages stages(backend, spec, hollow);
  const int rows = streams * kBlockSize;
  const auto draft = [&](int) { stages.Draft(streams); };
  const auto step = [&](int) {
    stages.Draft(streams);
    stages.Verify(rows, /*drafted=*/true);
    stages.Choose(stages.BatchOf(rows, /*drafted=*/true), /*drafted=*/true);
  };
  const auto model = [&](int) {
    const Pass pass = {backend,
                       {.rows = hollow.workspace.rows,
                        .size = rows,
                        .tree_rows = rows,
                        .page_table = hollow.state.page_table},
                       hollow.workspace.activations};
    RunKimi({&pass, 1}, hollow.kimi, hollow.state.target_kv, /*taps=*/{});
    pass.LmHead(hollow.kimi.vocabulary, rows);
  };
  ASSIGN_OR_RETURN(const double drafting, TimeInGraph(backend, kCalls, draft));
  ASSIGN_OR_RETURN(const double whole, TimeInGraph(backend, kCalls, step));
  ASSIGN_OR_RETURN(const double its_own, TimeInGraph(backend, kCalls, model));
  return Figures{{"streams", streams},
                 {"draft_us", 1e6 * drafting},
                 {"the_rest_us", 1e6 * (whole - its_own - drafting)},
                 {"together_us", 1e6 * (whole - its_own)}};
}

}  // namespace

Results DraftingTimes(Backend& backend, const DraftingOptions& options) {
  const int slots = std::ranges::max(options.streams);
  RankSpec spec = MakeSpec(
      K26Target().num_hidden_layers,
      {.slots = slots,
       .tree_budget = kAutoBudget,
       .tree_rows = slots * kBlockSize,
       .chunk_tokens = 1,
       .pages_per_slot = CeilDiv(options.context + kGrowth, kPageTokens)});
  spec.target.n_routed_experts = 16;  // They are not timed.
  if (options.fp8) spec.kv_format = KvFormat::kFp8;
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));
  // As FP8, noise would hold NaNs.
  const KvPool& latent = rank->state().target_kv;
  FillNoise(backend, latent.data,
            latent.Offset(latent.layers, 0) * backend.real_size(),
            /*radius=*/0);
  std::vector<Figures> results;
  for (const int streams : options.streams) {
    ASSIGN_OR_RETURN(
        results.emplace_back(),
        TimeStreams(backend, *rank, spec, streams, options.context));
  }
  return results;
}

}  // namespace kdtree
