// The dense MLP and the mixture of experts.

#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/vectors.h"

namespace kdtree::cpu {
namespace {

// A bank holds every expert's gate_up, and then every expert's down.
MlpWeights Stacks(const ExpertBank& bank) {
  const Matrix gate_up = {reinterpret_cast<Bf16*>(bank.data),
                          bank.experts * 2 * bank.width, bank.hidden,
                          bank.format};
  return {gate_up,
          {reinterpret_cast<Bf16*>(bank.data + gate_up.bytes()),
           bank.experts * bank.hidden, bank.width, bank.format}};
}

MlpWeights ExpertOf(const ExpertBank& bank, int expert) {
  const auto [gate_up, down] = Stacks(bank);
  return {HeadOf(gate_up, expert, bank.experts),
          HeadOf(down, expert, bank.experts)};
}

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Vectors FeedForward(const MlpWeights& weights, const Vectors& x) {
  const auto& [gate_up, down] = weights;
  Vectors hidden = Multiply(gate_up, x);
  for (Vector& h : hidden) {
    for (int i = 0; i < down.cols; ++i) {
      h[i] = h[2 * i] * Sigmoid(h[2 * i]) * h[2 * i + 1];
    }
    h.resize(down.cols);
  }
  return Multiply(down, hidden);
}

// The experts of the best groups, in order. A tie goes to the lower group.
std::vector<int> Eligible(const MoeWeights& weights, const Vector& keys) {
  std::vector<int> experts = AllRows(weights.routed.experts);
  if (weights.groups == 1) return experts;
  const int size = weights.routed.experts / weights.groups;
  Vector scores;
  for (auto group = keys.begin(); group != keys.end(); group += size) {
    Vector best(group, group + size);
    std::ranges::sort(best, std::greater());
    scores.push_back(best[0] + best[1]);
  }
  std::vector<int> kept = AllRows(weights.groups);
  std::ranges::stable_sort(kept, std::greater(),
                           [&](int group) { return scores[group]; });
  kept.resize(weights.top_groups);
  std::erase_if(experts, [&](int expert) {
    return std::ranges::count(kept, expert / size) == 0;
  });
  return experts;
}

void ChooseRoutes(const MoeWeights& weights, const Vector& logits,
                  std::span<Route> routes) {
  Vector keys(weights.routed.experts);
  for (size_t i = 0; i < keys.size(); ++i) {
    keys[i] = Sigmoid(logits[i]) + weights.bias[i];
  }
  std::vector<int> unchosen = Eligible(weights, keys);
  float total = 0;
  for (Route& route : routes) {
    const auto best = std::ranges::max_element(
        unchosen, {}, [&](int expert) { return keys[expert]; });
    route = {.expert = *best, .weight = Sigmoid(logits[*best])};
    total += route.weight;
    unchosen.erase(best);
  }
  for (Route& route : routes) {
    if (weights.normalize) route.weight /= total + 1e-20F;
    route.weight *= weights.scale;
  }
}

}  // namespace

size_t CpuBackend::ExpertBytes(const ExpertBank& bank) const {
  return size_t{2} * bank.width * RowLayout(bank.format, bank.hidden).bytes +
         size_t{1} * bank.hidden * RowLayout(bank.format, bank.width).bytes;
}

void CpuBackend::PackExperts(const PackExpertsParams& params) {
  const MlpWeights first = ExpertOf(params.bank, params.first);
  for (const auto matrix : {&MlpWeights::gate_up, &MlpWeights::down}) {
    const Matrix& from = params.experts.*matrix;
    Copy(const_cast<Bf16*>((first.*matrix).data), from.data, from.bytes());
  }
}

void CpuBackend::Mlp(const MlpParams& params) {
  const auto& [gate_up, down] = params.weights;
  const std::vector<int> rows = AllRows(params.rows);
  const Vectors x = Gather(Floats(params.x), gate_up.cols, rows);
  Scatter(FeedForward(params.weights, x), Floats(params.out), down.rows, rows);
}

void CpuBackend::Moe(const MoeParams& params) {
  const MoeWeights& weights = params.weights;
  const size_t top_k = weights.top_k;
  const size_t hidden = weights.routed.hidden;
  const size_t row_stride = (top_k + 1) * hidden;
  float* terms = Floats(params.terms);
  std::fill_n(params.routes, params.batch.size * top_k, Route{});
  std::fill_n(terms, params.batch.size * row_stride, 0.0F);

  const std::vector<int> rows = LiveRows(params.batch);
  const Vectors x = Gather(Floats(params.x), hidden, rows);
  Scatter(FeedForward(weights.shared, x), terms + top_k * hidden, row_stride,
          rows);

  // Rows are grouped by expert, so that each expert is decoded once.
  struct Group {
    Vectors x;
    std::vector<float> weights;
    std::vector<float*> terms;
  };
  std::vector<Group> groups(weights.routed.experts);
  const Vectors logits = Multiply(weights.router, x);
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::span routes(params.routes + rows[i] * top_k, top_k);
    ChooseRoutes(weights, logits[i], routes);
    for (size_t k = 0; k < top_k; ++k) {
      Group& group = groups[routes[k].expert];
      group.x.push_back(x[i]);
      group.weights.push_back(routes[k].weight);
      group.terms.push_back(terms + rows[i] * row_stride + k * hidden);
    }
  }
  for (int expert = 0; expert < weights.routed.experts; ++expert) {
    const Group& group = groups[expert];
    const Vectors y = FeedForward(ExpertOf(weights.routed, expert), group.x);
    for (size_t i = 0; i < y.size(); ++i) {
      AddScaled(y[i].data(), group.weights[i], group.terms[i], hidden);
    }
  }
}

}  // namespace kdtree::cpu
