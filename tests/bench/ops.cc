#include "tests/bench/ops.h"

#include <algorithm>
#include <numbers>

#include "tests/bench/rank_step.h"

namespace kdtree {
namespace {

constexpr int kPromptLayers = 7;

// Runs single ops of a loaded rank on one batch, always on the same input.
class OpTimer {
 public:
  OpTimer(Backend& backend, const Rank& rank)
      : backend_(backend),
        rank_(rank),
        w_(rank.layout().kimi),
        a_(rank.workspace().activations),
        arrays_(backend),
        after_norm_(a_) {}

  // Takes the batch's rows from `rows`.
  absl::Status Start(const std::vector<Row>& rows, Batch batch) {
    batch_ = batch;
    batch_.page_table = rank_.state().page_table;
    ASSIGN_OR_RETURN(batch_.rows, arrays_.Holding(rows));
    const size_t values = rows.size() * a_.hidden;
    ASSIGN_OR_RETURN(after_norm_.x, arrays_.Empty<Real>(values, sizeof(Bf16)));
    // The mean square is 1, as after a norm.
    FillNoise(backend_, a_.x, values * sizeof(Bf16),
              std::numbers::sqrt3_v<float>);
    FillNoise(backend_, a_.residual, values * sizeof(float));
    return backend_.Finish();
  }

  absl::StatusOr<double> Project() {
    return OverLayers([&](const KimiLayer& layer, int index) {
      backend_.MlaProject({.x = a_.x,
                           .batch = batch_,
                           .weights = layer.attention,
                           .rotary = w_.rotary,
                           .cache = rank_.state().target_kv,
                           .layer = index,
                           .queries = a_.projected});
    });
  }

  absl::StatusOr<double> Attend() {
    backend_.PlanAttention(batch_, rank_.state().target_kv.share);
    return OverLayers([&](const KimiLayer& layer, int index) {
      backend_.MlaAttend({.queries = a_.projected,
                          .batch = batch_,
                          .heads = layer.attention.heads,
                          .scale = w_.attention_scale,
                          .cache = rank_.state().target_kv,
                          .layer = index,
                          .value_up = layer.attention.value_up,
                          .out = a_.attended});
    });
  }

  absl::StatusOr<double> Output() {
    return OverLayers([&](const KimiLayer& layer, int) {
      pass().Linear(a_.attended, layer.attention_out, a_.terms);
      pass().AddToResidual(layer.ffn_norm);
    });
  }

  absl::StatusOr<double> Moe() {
    return OverLayers([&](const KimiLayer& layer, int index) {
      const auto& experts = std::get<MoeWeights>(layer.ffn);
      backend_.Moe({.x = a_.x,
                    .batch = batch_,
                    .weights = experts,
                    .routes = a_.routes[index],
                    .terms = a_.terms});
      pass().AddToResidual(layer.next_norm, experts.top_k + 1);
    });
  }

  // What Moe would take without its routed experts.
  absl::StatusOr<double> DenseOfMoe() {
    return OverLayers([&](const KimiLayer& layer, int) {
      const auto& experts = std::get<MoeWeights>(layer.ffn);
      pass().Linear(a_.x, experts.router, a_.terms);
      backend_.Mlp({a_.x, batch_.size, experts.shared, a_.terms});
      pass().AddToResidual(layer.next_norm);
    });
  }

  absl::StatusOr<double> Head() {
    return TimeInGraph(backend_, /*calls=*/4, [&](int) {
      Pass{backend_, batch_, a_}.LmHead(w_.vocabulary, batch_.size);
    });
  }

 private:
  Pass pass() const { return {backend_, batch_, after_norm_}; }

  // Seconds for one layer. The first, which has no experts, is left out.
  absl::StatusOr<double> OverLayers(
      const std::function<void(const KimiLayer&, int)>& op) {
    return TimeInGraph(backend_, static_cast<int>(w_.layers.size()) - 1,
                       [&](int i) { op(w_.layers[i + 1], i + 1); });
  }

  Backend& backend_;
  const Rank& rank_;
  const KimiWeights& w_;
  const Activations& a_;
  DeviceArrays arrays_;
  Activations after_norm_;  // Has an x of its own, so that a_.x stays.
  Batch batch_;
};

}  // namespace

Results DecodeOps(Backend& backend, const DecodeOpsOptions& options) {
  const int slots = std::ranges::max(options.streams);
  const RankSpec spec =
      MakeSpec(options.layers,
               {.slots = slots,
                .tree_rows = slots,
                .chunk_tokens = 1,
                .pages_per_slot = CeilDiv(options.context, kPageTokens)});
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));

  std::vector<Figures> results;
  for (const int streams : options.streams) {
    std::vector<Row> rows(streams);
    for (int i = 0; i < streams; ++i) {
      rows[i] = {.token = 0,
                 .position = options.context - 1,
                 .slot = i,
                 .cell = i,
                 .stream = i,
                 .segment_rows = 1};
    }
    OpTimer timer(backend, *rank);
    RETURN_IF_ERROR(timer.Start(
        rows, {.size = streams, .tree_rows = streams, .plain = true}));
    Figures figures = {{"rows", streams}};
    for (const auto& [name, op] : {std::pair{"project_us", &OpTimer::Project},
                                   {"attend_us", &OpTimer::Attend},
                                   {"output_us", &OpTimer::Output},
                                   {"moe_us", &OpTimer::Moe},
                                   {"head_us", &OpTimer::Head}}) {
      ASSIGN_OR_RETURN(const double seconds, (timer.*op)());
      figures.emplace_back(name, seconds * 1e6);
    }
    ASSIGN_OR_RETURN(
        const double experts,
        DistinctExperts(backend, *rank,
                        streams * spec.target.num_experts_per_tok));
    figures.emplace_back("experts", experts);
    results.push_back(figures);
  }
  return results;
}

Results PromptMoe(Backend& backend, const PromptMoeOptions& options) {
  const int most = std::ranges::max(options.rows);
  const RankSpec spec =
      MakeSpec(kPromptLayers, {.slots = 1,
                               .tree_rows = 1,
                               .chunk_tokens = most,
                               .pages_per_slot = CeilDiv(most, kPageTokens)});
  ASSIGN_OR_RETURN(const auto rank, LoadRank(backend, spec));

  std::vector<Figures> results;
  for (const int rows : options.rows) {
    OpTimer timer(backend, *rank);
    RETURN_IF_ERROR(
        timer.Start(std::vector<Row>(rows, {.token = 0}), {.size = rows}));
    ASSIGN_OR_RETURN(const double seconds, timer.Moe());
    ASSIGN_OR_RETURN(const double experts,
                     DistinctExperts(backend, *rank,
                                     rows * spec.target.num_experts_per_tok));
    ASSIGN_OR_RETURN(const double dense_seconds, timer.DenseOfMoe());
    results.push_back({{"rows", rows},
                       {"moe_us", seconds * 1e6},
                       {"routed_us", (seconds - dense_seconds) * 1e6},
                       {"experts", experts}});
  }
  return results;
}

}  // namespace kdtree
