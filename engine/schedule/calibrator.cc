#include "engine/schedule/calibrator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/weigh.h"

namespace kdtree {
namespace {

constexpr float kPriorVariance = 0.02F;
// The share of its certainty that a fit gives up at each sample. It then goes
// by about the last thousand.
constexpr float kForgetting = 5e-5F;
constexpr float kMinGain = 0.01F;
constexpr float kMaxGain = 8;

// Coverage moves by a sample's share of all so far, until that falls to this.
constexpr float kMinRate = 0.002F;
// The first depth's coverage scales all nodes alike, so its jitter misranks
// none. It is what ends a pause, so it stays quick.
constexpr float kFirstCoverageRate = 1.0F / 32;
constexpr float kMinCoverage = 1e-3F;

// The model ranks tokens by logit + temperature * noise. This is that sum,
// scaled so that neither weight exceeds 1.
Evidence ModelWeights(const Sampling& sampling) {
  const float logprob = 1 / std::max(sampling.temperature, 1.0F);
  const float noise = std::min(sampling.temperature, 1.0F);
  return {logprob, noise, logprob * noise};
}

}  // namespace

void Calibrator::Calibrate(Stream& stream) const {
  stream.calibrated = true;
  stream.width = std::min(stream.width, kPoolSize);
  for (int d = 0; d < kMaxTreeDepth; ++d) {
    stream.calibration[d] = fits_[Band(stream.sampling)][d].At(stream.sampling);
  }
}

void Calibrator::Learn(const Sampling& sampling, const DraftRecord& draft,
                       std::span<const Choice> run) {
  for (int d = 0; d < std::min<int>(std::ssize(run), kMaxTreeDepth); ++d) {
    fits_[Band(sampling)][d].Learn(sampling, draft.pool[d],
                                   draft.position + d + 1, run[d].chosen.token,
                                   d == 0 ? kFirstCoverageRate : kMinRate);
  }
}

int Calibrator::Band(const Sampling& sampling) {
  constexpr std::array<float, kBands - 1> kEdges = {0.1F, 0.5F, 0.85F, 1.2F};
  return static_cast<int>(
      std::ranges::upper_bound(kEdges, sampling.temperature) - kEdges.begin());
}

Calibration Calibrator::Fit::At(const Sampling& sampling) const {
  const Evidence weights = ModelWeights(sampling);
  return {.logprob_gain = gains[0] * weights.logprob,
          .noise_gain = gains[1] * weights.noise,
          .coverage = coverage,
          .joint_gain = gains[2] * weights.joint};
}

void Calibrator::Fit::Learn(const Sampling& sampling,
                            std::span<const ScoredToken, kPoolSize> pool,
                            int position, int token, float min_coverage_rate) {
  share /= 1 + share;
  const auto chosen = std::ranges::find(pool, token, &ScoredToken::token);
  const bool covered = chosen != pool.end();
  coverage = std::lerp(coverage, covered ? 1 : kMinCoverage,
                       std::max(share, min_coverage_rate));
  if (!covered) return;

  const Calibration calibration = At(sampling);
  std::array<Evidence, kPoolSize> evidence;
  float peak = -INFINITY;
  for (int i = 0; i < kPoolSize; ++i) {
    evidence[i] = Evidence::For(pool[i], position, sampling);
    peak = std::max(peak, evidence[i].Score(calibration));
  }
  float total = 0;
  Evidence sum;
  for (const Evidence& each : evidence) {
    const float odds = std::exp(each.Score(calibration) - peak);
    total += odds;
    sum.logprob += odds * each.logprob;
    sum.noise += odds * each.noise;
    sum.joint += odds * each.joint;
  }
  const Evidence seen = evidence[chosen - pool.begin()];
  const Evidence weights = ModelWeights(sampling);
  Ascend({weights.logprob * (seen.logprob - sum.logprob / total),
          weights.noise * (seen.noise - sum.noise / total),
          weights.joint * (seen.joint - sum.joint / total)});
}

void Calibrator::Fit::Ascend(const Gains& gradient) {
  const auto along = [&](const Gains& vector) {
    return std::inner_product(vector.begin(), vector.end(), gradient.begin(),
                              0.0F);
  };
  Gains step;
  for (size_t i = 0; i < step.size(); ++i)
    step[i] = kPriorVariance * gradient[i] - along(certainty[i]);
  const float surprise = 1 + along(step);
  for (size_t i = 0; i < step.size(); ++i) {
    gains[i] = std::clamp(gains[i] + step[i] / surprise,
                          i < 2 ? kMinGain : -kMaxGain, kMaxGain);
    for (size_t j = 0; j < step.size(); ++j) {
      certainty[i][j] =
          (1 - kForgetting) * (certainty[i][j] + step[i] * step[j] / surprise);
    }
  }
}

}  // namespace kdtree
