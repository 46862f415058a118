#include "engine/schedule/prefill_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/checkpoint/config.h"
#include "kernels/types.h"

namespace kdtree {
namespace {

// Variances of natural logarithms.
constexpr double kGuessError = 1;  // Of each price, and again of all together.
constexpr double kDrift = 1e-4;    // Of each price, from one step to the next.
constexpr double kNoise = 2.5e-3;  // Of one step's time.

// One step moves a prediction by at most this factor, so a stall is soon
// forgotten.
constexpr double kMostSurprise = 2;

// A step of few rows reads few experts, so all that it says of a full one is
// that the prices are no higher than would make it this long.
constexpr double kShortStepSeconds = 0.1;

// Too high a fixed price makes rows look cheap, and then a step overshoots.
constexpr double kMostFixedSeconds = kShortStepSeconds / 4;

PrefillCost::Prices Amounts(const Work& work) {
  return {1, work.rows, work.cells, work.pairs};
}

double Dot(const PrefillCost::Prices& a, const PrefillCost::Prices& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The weights that one token is multiplied by in a layer with experts.
double ActiveWeights(const TargetConfig& target) {
  const double hidden = target.hidden_size;
  const double query_input =
      target.q_lora_rank > 0 ? target.q_lora_rank : hidden;
  const double head =
      query_input * kQueryDim + (2 * kLatentDim + hidden) * kHeadDim;
  const int experts = target.num_experts_per_tok + target.n_shared_experts;
  return hidden * (target.q_lora_rank + kMlaCellDim) +
         head * target.num_attention_heads +
         3 * hidden * target.moe_intermediate_size * experts;
}

}  // namespace

PrefillCost::Prices PrefillCost::Guess(const TargetConfig& target, int ranks,
                                       bool on_gpu) {
  const double products_per_second = on_gpu ? 2.5e13 * ranks : 2e9;
  const double product = target.num_hidden_layers / products_per_second;
  const double row = product * ActiveWeights(target);
  const double pair =
      product * target.num_attention_heads * (kMlaCellDim + kLatentDim);
  // Reading a cell takes as long as using it for this many rows.
  const double read = on_gpu ? 4 : 1;
  return {kMostFixedSeconds, row, read * pair, pair};
}

PrefillCost::PrefillCost(const Prices& guess) : prices_(guess) {
  prices_[0] = std::min(prices_[0], kMostFixedSeconds);
  for (int i = 0; i < kPrices; ++i) {
    covariance_[i].fill(kGuessError);
    covariance_[i][i] += kGuessError;
  }
}

double PrefillCost::Predict(const Work& work) const {
  return Dot(prices_, Amounts(work));
}

// An extended Kalman filter. It works on logarithms, so prices stay positive
// and errors are relative. A surprise is blamed on the prices that made up the
// prediction, and most on those that are least certain.
void PrefillCost::Observe(const Work& work, double seconds) {
  const double predicted = Predict(work);
  if (std::max(predicted, seconds) < kShortStepSeconds) return;
  seconds = std::max(seconds, kShortStepSeconds);
  const double surprise = std::log(
      std::clamp(seconds / predicted, 1 / kMostSurprise, kMostSurprise));
  Prices shares = Amounts(work);
  for (int i = 0; i < kPrices; ++i) shares[i] *= prices_[i] / predicted;
  Prices blame;
  for (int i = 0; i < kPrices; ++i) blame[i] = Dot(covariance_[i], shares);
  double variance = Dot(blame, shares) + kNoise;

  // What lies beyond two deviations is a change in the whole device's speed.
  const double change = std::max(surprise * surprise - 4 * variance, 0.0);
  for (double& part : blame) part += change;
  variance += change;

  for (int i = 0; i < kPrices; ++i) {
    prices_[i] *= std::exp(surprise * blame[i] / variance);
    for (int j = 0; j < kPrices; ++j) {
      covariance_[i][j] += change - blame[i] * blame[j] / variance;
    }
    if (covariance_[i][i] < kGuessError) covariance_[i][i] += kDrift;
  }
  prices_[0] = std::min(prices_[0], kMostFixedSeconds);
}

}  // namespace kdtree
