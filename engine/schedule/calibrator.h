// Learns how far to trust the drafter's probabilities, and the shared noise.
#pragma once

#include <array>
#include <span>

#include "kernels/batch.h"

namespace kdtree {

// A logistic regression for each depth and band of temperatures. It decides
// which nodes are verified, so it can change a step's speed but not its tokens.
class Calibrator {
 public:
  // Makes `stream` calibrated.
  void Calibrate(Stream& stream) const;

  // Learns from each depth that a calibrated stream's walk reached.
  void Learn(const Sampling& sampling, const DraftRecord& draft,
             std::span<const Choice> run);

 private:
  static constexpr int kBands = 5;

  // For the log-probability, the noise and their product.
  using Gains = std::array<float, 3>;

  // Its gains are relative to the weights of logits and noise in the model.
  // They follow a Kalman filter, which learns quickly and then holds still
  // enough to rank nodes well.
  struct Fit {
    Gains gains = {1, 1, 0};
    std::array<Gains, 3> certainty = {};  // The prior covariance less theirs.
    float coverage = 0.9F;
    float share = 1.0F / 16;  // Of the latest sample; the prior counts as 16.

    Calibration At(const Sampling& sampling) const;
    void Learn(const Sampling& sampling,
               std::span<const ScoredToken, kPoolSize> pool, int position,
               int token, float min_coverage_rate);
    void Ascend(const Gains& gradient);
  };

  static int Band(const Sampling& sampling);

  std::array<std::array<Fit, kMaxTreeDepth>, kBands> fits_;
};

}  // namespace kdtree
