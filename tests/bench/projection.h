// A drafter of a chosen quality, and a loop that speculates with it. They stand
// in for real weights when ways of speculating are compared.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/schedule/speculator.h"
#include "engine/step/plan.h"

namespace kdtree {

// The model's tokens after a root.
using Future = std::array<int32_t, kMaxTreeDepth>;

// At each depth its probabilities follow Zipf's law, with a log-normal
// exponent, and the model's token is drawn from them. Once that is not its
// first choice, it is lost for the rest of the block two times in five.
class ScriptedDrafter {
 public:
  enum class Quality : uint8_t {
    kStrong,  // As a chain, 4.73 tokens a pass: the best published for Kimi.
    kWeak,    // 2.7, as published for a sustained run.
    kWrong,   // As confident as the strong one, and never right.
  };

  ScriptedDrafter(Quality quality, int vocab_size);

  Candidates Draft(const Future& future);

 private:
  using Odds = std::vector<double>;  // By rank.

  bool wrong_;
  int vocab_size_;
  std::array<std::vector<Odds>, kMaxTreeDepth> kinds_;
  std::mt19937 random_;
};

struct Projection {
  double tokens_per_second = 0;
  double step_seconds = 0;
  double rows_per_stream = 0;
  double drafted_share = 0;  // Of the steps.
};

struct ProjectionLoad {
  Speculation speculation;
  int streams = 0;
  int context = 0;     // Every step starts there, from a new root.
  int vocab_size = 0;  // Of the roots.
  int steps = 0;
};

// Runs greedy steps, with the next always queued. They are timed by the runner.
absl::StatusOr<Projection> Project(StepRunner& runner, const StepLimits& limits,
                                   Speculator& speculator,
                                   const ProjectionLoad& load);

// The tokens that a stream gets from a step, on average, if Project runs `load`
// with `drafter`. This builds and walks the trees on the host, and times
// nothing. REQUIRES: the speculation is not `auto`.
double TokensPerPass(ScriptedDrafter drafter, const StepLimits& limits,
                     const ProjectionLoad& load);

}  // namespace kdtree
