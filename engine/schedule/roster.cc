#include "engine/schedule/roster.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kdtree {
namespace {

// A request may pass this many older ones that do not fit. Each costs a lookup
// in the cache whenever the queue is looked at.
constexpr int kMostPassed = 8;

}  // namespace

void Roster::Add(RequestId id, Sequence sequence) {
  waiting_.emplace(id, std::move(sequence));
  may_admit_ = true;
}

void Roster::Cancel(RequestId id, absl::Status why) {
  if (auto waiting = waiting_.extract(id)) {
    waiting.mapped().Fail(std::move(why));
    may_admit_ = true;
  } else if (const auto found = running_.find(id); found != running_.end()) {
    found->second.sequence.Fail(std::move(why));
    RetireIfDone(found);
  }
}

void Roster::Close(const absl::Status& why) {
  for (auto& [id, running] : std::exchange(running_, {})) {
    running.sequence.Fail(why);
    Release(running);
  }
  for (auto& [id, sequence] : std::exchange(waiting_, {})) sequence.Fail(why);
}

bool Roster::MakeWayForOldest() {
  while (!waiting_.empty() && !running_.empty() &&
         waiting_.begin()->first < running_.begin()->first) {
    KvCache::Hit hit = Find(waiting_.begin()->second);
    if (slots_.size() > 0 && hit.demand <= Room()) {
      Admit(waiting_.begin(), std::move(hit));
    } else if (!PreemptYoungest()) {
      return false;
    }
  }
  return true;
}

void Roster::AdmitWaiting() {
  if (!std::exchange(may_admit_, false)) return;
  int passed = 0;
  for (auto next = waiting_.begin();
       next != waiting_.end() && slots_.size() > 0 && passed <= kMostPassed;) {
    const auto entry = next++;
    const auto& [id, sequence] = *entry;
    if (ShouldFollow(id, sequence)) continue;
    KvCache::Hit hit = Find(sequence);
    if (hit.demand <= Room()) {
      Admit(entry, std::move(hit));
    } else if (hit.demand <= Room(/*before=*/id)) {
      return;
    } else {
      ++passed;
    }
  }
}

bool Roster::Reserve(Running& running, int tokens) {
  while (cache_.available() < PagesFor(tokens) - running.lease.size()) {
    if (&running == &running_.rbegin()->second || !PreemptYoungest()) {
      return false;
    }
  }
  cache_.Grow(running.lease, PagesFor(tokens));
  return true;
}

void Roster::EndStep() {
  ++committed_steps_;
  for (auto next = running_.begin(); next != running_.end();) {
    RetireIfDone(next++);
  }
}

EngineLoad Roster::load() const {
  return {.waiting_requests = static_cast<int>(waiting_.size()),
          .running_requests = static_cast<int>(running_.size()),
          .free_kv_tokens = int64_t{cache_.available()} * kPageTokens,
          .steps = committed_steps_,
          .preemptions = preemptions_};
}

// Whether an older request is about to compute much of this one's prompt: at
// least half of what is left of its own. Waiting for that costs little.
bool Roster::ShouldFollow(RequestId id, const Sequence& sequence) const {
  if (!cache_.shares_prefixes() || sequence.scoring()) return false;
  return std::any_of(
      running_.begin(), running_.lower_bound(id), [&](const auto& entry) {
        const Sequence& leader = entry.second.sequence;
        const int start = entry.second.computed;
        const int end = RoundUp((start + leader.length()) / 2, kPageTokens);
        const auto agree = [&](int from, int to) {
          return std::equal(&sequence.tokens()[from], &sequence.tokens()[to],
                            &leader.tokens()[from]);
        };
        return start < end && end < leader.length() &&
               end < sequence.length() &&
               leader.request().cache_salt == sequence.request().cache_salt &&
               agree(start, end) && agree(0, start);
      });
}

// The most pages that a newcomer could have if only the requests older than
// `before` were running. Each of those that can still grow is left a page, or
// the newcomer would often be preempted before its prefill had paid for itself.
int Roster::Room(RequestId before) const {
  int room = cache_.available();
  for (const auto& [id, running] : running_) {
    if (id >= before) {
      room += running.lease.size();
    } else if (running.lease.size() <
               PagesFor(running.sequence.final_length())) {
      --room;
    }
  }
  return room;
}

KvCache::Hit Roster::Find(const Sequence& sequence) const {
  // A page holds KV, but not the logits that came with it.
  if (sequence.scoring()) return {.demand = PagesFor(sequence.length())};
  return cache_.Find(sequence.prefix(sequence.length()));
}

void Roster::Admit(WaitingMap::iterator entry, KvCache::Hit hit) {
  auto waiting = waiting_.extract(entry);
  waiting.mapped().NoteCached(hit.tokens());
  const int cached = hit.device_tokens();
  Running running{.sequence = std::move(waiting.mapped()),
                  .lease = cache_.Open(slots_.Take(), std::move(hit)),
                  .prefilled = cached,
                  .computed = cached};
  cache_.Grow(running.lease, PagesFor(running.sequence.length()));
  running_.emplace(waiting.key(), std::move(running));
}

bool Roster::PreemptYoungest() {
  auto& [id, youngest] = *running_.rbegin();
  if (InFlight(youngest)) return false;
  ++preemptions_;
  Release(youngest);
  waiting_.emplace(id, std::move(youngest.sequence));
  running_.erase(std::prev(running_.end()));
  return true;
}

void Roster::RetireIfDone(RunningMap::iterator entry) {
  const Running& running = entry->second;
  if (!running.sequence.ended() || InFlight(running)) return;
  Release(running);
  running_.erase(entry);
}

void Roster::Release(const Running& running) {
  slots_.Return(running.lease.slot());
  cache_.Close(running.lease);
  may_admit_ = true;
}

}  // namespace kdtree
