#pragma once

#include <cstdint>
#include <limits>
#include <map>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/schedule/kv_cache.h"
#include "engine/schedule/pages.h"
#include "engine/schedule/sequence.h"

namespace kdtree {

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

// Decides which requests run and which wait, and so who holds a slot and pages.
//
// A request is admitted with the pages for its whole prompt. One that then runs
// out takes those of the youngest, which goes back to wait and later recomputes
// what the cache has lost. The pool holds a full context, so the oldest always
// gets what it needs. Nothing is freed while an uncommitted step uses it.
class Roster {
 public:
  // Ids rise with time, so this is in order of age.
  using RunningMap = std::map<RequestId, Running>;

  // `cache` must outlive this.
  Roster(int slots, KvCache& cache) : slots_(slots), cache_(cache) {}

  // REQUIRES: `id` is above every earlier one.
  void Add(RequestId id, Sequence sequence);

  // Does nothing if the request has ended.
  void Cancel(RequestId id, absl::Status why);

  // Fails every request.
  void Close(const absl::Status& why);

  // Once a request that was passed is the oldest, those that passed it give
  // way. False if that takes a pause, for their step to end.
  bool MakeWayForOldest();

  // Oldest first. A request that does not fit is passed only while older ones
  // are what keeps it out.
  void AdmitWaiting();

  // Gives `running` the pages for `tokens`, if need be by preempting younger
  // requests. False if there are too few even so.
  bool Reserve(Running& running, int tokens);

  // Pages have been cached or freed, which may let a request in.
  void NoteCacheChange() { may_admit_ = true; }

  // The oldest step has been committed. Frees what ended requests held.
  void EndStep();

  int64_t committed_steps() const { return committed_steps_; }
  bool InFlight(const Running& running) const {
    return running.last_step >= committed_steps_;
  }

  RunningMap& running() { return running_; }
  bool empty() const { return running_.empty() && waiting_.empty(); }
  EngineLoad load() const;

 private:
  using WaitingMap = std::map<RequestId, Sequence>;

  bool ShouldFollow(RequestId id, const Sequence& sequence) const;
  int Room(RequestId before = std::numeric_limits<RequestId>::max()) const;
  KvCache::Hit Find(const Sequence& sequence) const;
  void Admit(WaitingMap::iterator entry, KvCache::Hit hit);
  bool PreemptYoungest();  // False if a step still uses it.
  void RetireIfDone(RunningMap::iterator entry);
  void Release(const Running& running);

  FreeList slots_;
  KvCache& cache_;
  WaitingMap waiting_;
  RunningMap running_;
  bool may_admit_ = false;  // Something has changed for those that wait.
  int64_t committed_steps_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace kdtree
