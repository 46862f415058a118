#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/schedule/kv_cache.h"
#include "engine/schedule/prefill_cost.h"
#include "engine/schedule/roster.h"
#include "engine/schedule/sequence.h"
#include "engine/step/plan.h"

namespace kdtree {

// Decides what each step runs: a stream for each of the roster's requests that
// is decoding, and then chunks of the others' prompts.
//
// A step is planned before the one in front of it is committed. So a stream
// owns pages for the most that both can emit.
class Batcher {
 public:
  // REQUIRES: a slot and the pool each hold `info.max_model_len` tokens.
  Batcher(const ModelInfo& info, const StepLimits& limits,
          const CacheOptions& cache, const PrefillCost::Prices& prices);

  // As the Roster's.
  void Add(RequestId id, Sequence sequence) {
    roster_.Add(id, std::move(sequence));
  }
  void Cancel(RequestId id, absl::Status why) {
    roster_.Cancel(id, std::move(why));
  }

  // Fails every request. Nothing but load() may be called afterwards.
  void Close(const absl::Status& why);

  // The next step, or nothing if no request can move before the next Commit.
  // REQUIRES: at most one step is uncommitted.
  std::optional<StepPlan> Plan();

  // Takes the result of the oldest uncommitted step, and the time that it took.
  void Commit(const StepResult& result, double seconds,
              std::span<const Choice> scores = {});

  // For each stream of that step, its guide or null.
  std::vector<Guide*> Guides() const;

  int uncommitted_steps() const { return static_cast<int>(steps_.size()); }
  bool idle() const { return roster_.empty(); }
  EngineLoad load() const { return roster_.load(); }

 private:
  // What is left to do when a step has run.
  struct Step {
    std::vector<Running*> streams;                   // As in its plan.
    std::vector<std::pair<Running*, int>> prompts;   // With how far each gets.
    std::vector<std::pair<Running*, Chunk>> scored;  // As in its plan.
    std::optional<Work> work;  // If it has chunks, and restores nothing.
    std::vector<int32_t> spare_pages;  // That it is the last to use.
  };

  void Fill();

  // False if pages are short, and then it has planned nothing.
  bool PlanDecode(Running& running);

  void PlanRestore(Running& running, std::optional<double> seconds);
  void PlanPrompts(std::span<Running* const> prompts);
  void StartDecoding(Running& running);
  Work StreamWork() const;
  void AddChunk(Running& running, int tokens);
  void AddStream(Running& running, Stream stream, int depth);
  void Join(Running& running);

  void Advance(Running& running, int computed);

  const StepLimits limits_;
  const Speculation speculation_;
  const int context_;

  KvCache cache_;
  Roster roster_;
  PrefillCost cost_;
  double decode_seconds_ = 0;  // Of the last step that had only streams.

  // The step being planned.
  StepPlan plan_;
  Step step_;

  std::deque<Step> steps_;  // Uncommitted.
};

}  // namespace kdtree
