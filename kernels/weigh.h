// What drafted tokens and nodes are worth: the logic that both back ends, and
// the host that calibrates it, run word for word.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/noise.h"
#include "kernels/types.h"

namespace kdtree {

// What a Calibration's gains multiply. All are finite, whatever was drafted.
struct Evidence {
  float logprob = 0;  // The drafter's.
  float noise = 0;    // What the model will draw for the token.
  // Their product lets noise count for more where the drafter knows less. It is
  // zero about where a pool ends, so the other two gains can choose the pool.
  float joint = 0;

  KDTREE_PORTABLE static Evidence For(ScoredToken candidate, int position,
                                      const Sampling& sampling) {
    const float logprob = fmaxf(candidate.logprob, -100);
    if (IsGreedy(sampling)) return {logprob};
    const float noise = Gumbel(sampling.seed, position, candidate.token);
    return {logprob, noise, fmaxf(logprob + 7, -10) * noise / 10};
  }

  KDTREE_PORTABLE float Score(const Calibration& calibration) const {
    return calibration.logprob_gain * logprob + calibration.noise_gain * noise +
           calibration.joint_gain * joint;
  }
};

// The model's noise at one depth of a draft, in the drafter's logits. A token
// from far down the drafter's list can win by its noise, so it must be listed.
class SharedNoise {
 public:
  KDTREE_PORTABLE SharedNoise(const Stream& stream, const Cursor* cursors,
                              int depth) {
    if (!stream.calibrated) return;
    const Calibration& calibration = stream.calibration[depth - 1];
    scale_ = calibration.noise_gain / calibration.logprob_gain;
    seed_ = stream.sampling.seed;
    position_ = cursors[stream.slot].position + depth;
  }

  KDTREE_PORTABLE bool silent() const { return scale_ == 0; }

  KDTREE_PORTABLE float operator()(int token) const {
    return silent() ? 0 : scale_ * Gumbel(seed_, position_, token);
  }

 private:
  float scale_ = 0;
  uint64_t seed_ = 0;
  int position_ = 0;
};

// Puts the token that has scores[index] in its place in `sorted`, with its
// calibrated log-probability.
KDTREE_PORTABLE inline void PlaceCandidate(const float (&scores)[kPoolSize],
                                           int index, int token, float coverage,
                                           ScoredToken* sorted) {
  const float mine = scores[index];
  float peak = mine;
  int rank = 0;
  for (int i = 0; i < kPoolSize; ++i) {
    peak = fmaxf(peak, scores[i]);
    rank += scores[i] > mine || (scores[i] == mine && i < index) ? 1 : 0;
  }
  float total = 0;
  for (const float score : scores) total += expf(score - peak);
  sorted[rank] = {token, mine - peak + logf(coverage / total)};
}

// Keeps NaN out of a DraftRecord, so that its nodes can be ranked.
KDTREE_PORTABLE inline float RecordedWeight(double weight) {
  return fmaxf(static_cast<float>(weight), -INFINITY);
}

// How many nodes of stream `other` rank before one node of `stream`.
KDTREE_PORTABLE inline int NodesBefore(const DraftRecord* records, int stream,
                                       int node, int other) {
  const float mine = records[stream].weight[node];
  int count = 0;
  for (int i = 0; i < records[other].nodes; ++i) {
    const float theirs = records[other].weight[i];
    const bool earlier = other == stream ? i < node : other < stream;
    count += theirs > mine || (theirs == mine && earlier) ? 1 : 0;
  }
  return count;
}

KDTREE_PORTABLE inline bool Keeps(const Pruning& pruning, int rank,
                                  float weight) {
  return rank < pruning.nodes && weight >= pruning.min_weight;
}

}  // namespace kdtree
