#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/schedule/kv_cache.h"
#include "engine/schedule/pages.h"
#include "engine/schedule/prefill_cost.h"
#include "engine/schedule/sequence.h"
#include "engine/step/plan.h"

namespace kdtree {

// Decides what each step runs, and who holds which slot and pages.
//
// A request is admitted with the pages for its whole prompt. One that then runs
// out takes those of the youngest, which goes back to wait and later recomputes
// what the cache has lost. The pool holds a full context, so the oldest always
// gets what it needs.
//
// A step is planned before the one in front of it is committed. So a stream
// owns pages for the most that both can emit, and a slot or page is freed only
// once no uncommitted step uses it.
class Batcher {
 public:
  // REQUIRES: a slot and the pool each hold `info.max_model_len` tokens.
  Batcher(const ModelInfo& info, const StepLimits& limits,
          const CacheOptions& cache, const PrefillCost::Prices& prices);

  // REQUIRES: `id` is above every earlier one.
  void Add(RequestId id, Sequence sequence);

  // Does nothing if the request has ended.
  void Cancel(RequestId id, absl::Status why);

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
  bool idle() const { return running_.empty() && waiting_.empty(); }
  EngineLoad load() const;

 private:
  // A sequence that has a slot.
  struct Running {
    Sequence sequence;
    Lease lease;
    int prefilled = 0;       // Tokens that it has, or that are in its steps.
    int computed = 0;        // Tokens whose KV is committed.
    bool decoding = false;   // It has had a stream.
    int64_t last_step = -1;  // The latest step that it is in,
    int most_emitted = 0;    // and the most tokens that it can get there.
  };
  using RunningMap = std::map<RequestId, Running>;
  using WaitingMap = std::map<RequestId, Sequence>;

  // What is left to do when a step has run.
  struct Step {
    std::vector<Running*> streams;                   // As in its plan.
    std::vector<std::pair<Running*, int>> prompts;   // With how far each gets.
    std::vector<std::pair<Running*, Chunk>> scored;  // As in its plan.
    std::optional<Work> work;  // If it has chunks, and restores nothing.
    std::vector<int32_t> spare_pages;  // That it is the last to use.
  };

  void Fill();

  // These return false if pages are short, and then have planned nothing.
  bool PlanDecode(Running& running);
  bool Reserve(Running& running, int tokens);

  void PlanRestore(Running& running);
  void PlanPrompts(std::span<Running* const> prompts);
  Work StreamWork() const;
  void AddChunk(Running& running, int tokens);
  void AddStream(Running& running, Stream stream, int depth);
  void Join(Running& running);

  bool MakeWayForOldest();
  void AdmitWaiting();
  bool ShouldFollow(RequestId id, const Sequence& sequence) const;
  int Room(RequestId before = std::numeric_limits<RequestId>::max()) const;
  KvCache::Hit Find(const Sequence& sequence) const;
  void Admit(WaitingMap::iterator entry, KvCache::Hit hit);
  bool PreemptYoungest();  // False if a step still uses it.

  void Advance(Running& running, int computed);
  void RetireIfDone(RunningMap::iterator entry);
  void Release(const Running& running);

  int64_t PlannedStep() const { return committed_steps_ + uncommitted_steps(); }
  bool InFlight(const Running& running) const {
    return running.last_step >= committed_steps_;
  }

  const StepLimits limits_;
  const Speculation speculation_;
  const int context_;

  FreeList slots_;
  KvCache cache_;
  PrefillCost cost_;

  // Ids rise with time, so both are in order of age.
  WaitingMap waiting_;
  RunningMap running_;
  bool may_admit_ = false;  // Something has changed for those that wait.

  // The step being planned.
  StepPlan plan_;
  Step step_;

  std::deque<Step> steps_;  // Uncommitted.
  int64_t committed_steps_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace kdtree
