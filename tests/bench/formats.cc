#include "tests/bench/formats.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "kernels/random_weights.h"
#include "tests/bench/k26.h"

namespace kdtree {
namespace {

// Each has other inputs, so that L2 holds few of its experts.
constexpr int kCalls = 16;

absl::StatusOr<Matrix> RandomStack(Backend& backend, DeviceArrays& arrays,
                                   Matrix one, int count = 1) {
  Matrix stack = one;
  stack.rows *= count;
  ASSIGN_OR_RETURN(stack.data, arrays.Empty<Bf16>(stack.bytes(), 1));
  backend.FillRandom(RandomWeights(stack, one.rows, /*seed=*/one.rows,
                                   1 / std::sqrt(1.0F * one.cols)));
  return stack;
}

absl::StatusOr<MlpWeights> RandomMlps(Backend& backend, DeviceArrays& arrays,
                                      const ExpertBank& like) {
  const auto& [data, count, hidden, width, format] = like;
  MlpWeights mlps;
  ASSIGN_OR_RETURN(mlps.gate_up,
                   RandomStack(backend, arrays,
                               {nullptr, 2 * width, hidden, format}, count));
  ASSIGN_OR_RETURN(
      mlps.down,
      RandomStack(backend, arrays, {nullptr, hidden, width, format}, count));
  return mlps;
}

// Only the routed experts are in `format`.
absl::StatusOr<MoeWeights> RandomLayer(Backend& backend, DeviceArrays& arrays,
                                       const OpLimits& shape, Format format) {
  MoeWeights layer = {.top_k = shape.top_k,
                      .routed = {nullptr, shape.experts, shape.hidden,
                                 shape.expert_width, format}};
  ExpertBank& bank = layer.routed;
  ASSIGN_OR_RETURN(bank.data, arrays.Empty<std::byte>(
                                  bank.experts, backend.ExpertBytes(bank)));
  ASSIGN_OR_RETURN(const MlpWeights stored, RandomMlps(backend, arrays, bank));
  backend.PackExperts({.experts = stored, .count = bank.experts, .bank = bank});
  ASSIGN_OR_RETURN(layer.shared, RandomMlps(backend, arrays,
                                            {nullptr, 1, bank.hidden,
                                             bank.width, Format::kBf16}));
  ASSIGN_OR_RETURN(
      layer.router,
      RandomStack(backend, arrays, {nullptr, bank.experts, bank.hidden}));
  ASSIGN_OR_RETURN(layer.bias,
                   arrays.Holding(std::vector<float>(bank.experts)));
  return layer;
}

absl::StatusOr<double> BytesPerSecond(Backend& backend, const MoeWeights& layer,
                                      int rows) {
  DeviceArrays arrays(backend);
  const size_t values = size_t{1} * rows * layer.routed.hidden;
  const size_t visits = size_t{1} * rows * layer.top_k;
  ASSIGN_OR_RETURN(Bf16 * x, arrays.Empty<Bf16>(kCalls * values));
  FillNoise(backend, x, kCalls * values * sizeof(Bf16));
  ASSIGN_OR_RETURN(Route * routes, arrays.Empty<Route>(kCalls * visits));
  ASSIGN_OR_RETURN(Real * terms, arrays.Empty<Real>((layer.top_k + 1) * values,
                                                    sizeof(Bf16)));
  const auto time = [&](Row row) -> absl::StatusOr<double> {
    ASSIGN_OR_RETURN(Row * batch, arrays.Holding(std::vector(rows, row)));
    return TimeInGraph(backend, kCalls, [&](int i) {
      backend.Moe({reinterpret_cast<Real*>(x + i * values),
                   {.rows = batch, .size = rows},
                   layer,
                   routes + i * visits,
                   terms});
    });
  };
  ASSIGN_OR_RETURN(const double idle, time({.token = -1}));
  ASSIGN_OR_RETURN(const double busy, time({.token = 0}));

  std::vector<Route> chosen(kCalls * visits);
  backend.Copy(chosen.data(), routes, chosen.size() * sizeof(Route));
  RETURN_IF_ERROR(backend.Finish());
  std::set<std::pair<size_t, int>> reads;
  for (size_t i = 0; i < chosen.size(); ++i) {
    reads.emplace(i / visits, chosen[i].expert);
  }
  return static_cast<double>(reads.size() * backend.ExpertBytes(layer.routed)) /
         kCalls / (busy - idle);
}

}  // namespace

Results ExpertFormats(Backend& backend, const FormatsOptions& options) {
  const TargetConfig model = K26Target();
  const int width = kRankOfEight.Of(model.moe_intermediate_size).count;
  const OpLimits shape = {.rows = std::ranges::max(options.rows),
                          .hidden = model.hidden_size,
                          .mlp_width = width,
                          .experts = model.n_routed_experts,
                          .expert_width = width,
                          .top_k = model.num_experts_per_tok};
  RETURN_IF_ERROR(backend.Reserve(shape));
  std::vector<Figures> results;
  for (const int rows : options.rows) results.push_back({{"rows", rows}});
  for (const Format format :
       {Format::kInt4, Format::kNvfp4, Format::kFp8, Format::kBf16}) {
    DeviceArrays arrays(backend);
    ASSIGN_OR_RETURN(const MoeWeights layer,
                     RandomLayer(backend, arrays, shape, format));
    for (size_t i = 0; i < results.size(); ++i) {
      ASSIGN_OR_RETURN(const double rate,
                       BytesPerSecond(backend, layer, options.rows[i]));
      results[i].emplace_back(
          absl::AsciiStrToLower(FormatName(format)) + "_GB_per_s", rate / 1e9);
    }
  }
  return results;
}

}  // namespace kdtree
