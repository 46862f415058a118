#include "engine/schedule/batcher.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/check.h"
#include "engine/schedule/budget.h"
#include "engine/schedule/chunks.h"

namespace kdtree {
namespace {

// A request may pass this many older ones that do not fit. Each costs a lookup
// in the cache whenever the queue is looked at.
constexpr int kMostPassed = 8;

int Length(const Sequence& sequence) {
  return static_cast<int>(sequence.tokens().size());
}

// The position of the newest token.
int Root(const Sequence& sequence) { return Length(sequence) - 1; }

Prefix PrefixOf(const Sequence& sequence, int tokens) {
  return {sequence.request().cache_salt, sequence.tokens().first(tokens)};
}

}  // namespace

Batcher::Batcher(const ModelInfo& info, const StepLimits& limits,
                 const CacheOptions& cache, const PrefillCost::Prices& prices)
    : limits_(limits),
      speculation_(info.speculation),
      context_(info.max_model_len),
      slots_(limits.slots),
      cache_(static_cast<int>(info.kv_cache_tokens / kPageTokens), cache),
      cost_(prices) {
  CHECK(PagesFor(context_) <=
        std::min(cache_.available(), limits.pages_per_slot));
}

void Batcher::Add(RequestId id, Sequence sequence) {
  waiting_.emplace(id, std::move(sequence));
  may_admit_ = true;
}

void Batcher::Cancel(RequestId id, absl::Status why) {
  if (auto waiting = waiting_.extract(id)) {
    waiting.mapped().Fail(std::move(why));
    may_admit_ = true;
  } else if (const auto found = running_.find(id); found != running_.end()) {
    found->second.sequence.Fail(std::move(why));
    RetireIfDone(found);
  }
}

void Batcher::Close(const absl::Status& why) {
  for (const Step& step : steps_) cache_.Free(step.spare_pages);
  for (auto& [id, running] : std::exchange(running_, {})) {
    running.sequence.Fail(why);
    Release(running);
  }
  for (auto& [id, sequence] : std::exchange(waiting_, {})) sequence.Fail(why);
}

std::optional<StepPlan> Batcher::Plan() {
  CHECK(uncommitted_steps() < StepRunner::kStepsInFlight);
  Fill();
  if (step_.streams.empty() && step_.prompts.empty()) return std::nullopt;
  plan_.saves = cache_.TakeSaves();
  // Under `auto` the device prunes the trees, knowing what each is worth.
  if (speculation_.kind != Speculation::Kind::kAuto) {
    ShrinkTrees(plan_.streams, limits_.tree_rows);
  }
  steps_.push_back(std::exchange(step_, {}));
  return std::exchange(plan_, {});
}

void Batcher::Commit(const StepResult& result, double seconds,
                     std::span<const Choice> scores) {
  const Step& step = steps_.front();
  CHECK(result.size() == step.streams.size());
  if (step.work) cost_.Observe(*step.work, seconds);
  for (const auto& [running, end] : step.prompts) Advance(*running, end);
  for (const auto& [running, chunk] : step.scored) {
    running->sequence.NoteScores(chunk.position, scores.first(chunk.tokens));
    scores = scores.subspan(chunk.tokens);
  }
  for (size_t i = 0; i < result.size(); ++i) {
    Running& running = *step.streams[i];
    running.sequence.Commit(result[i]);
    Advance(running, Root(running.sequence));
  }
  cache_.Free(step.spare_pages);
  if (!step.prompts.empty() || !step.spare_pages.empty()) may_admit_ = true;
  steps_.pop_front();
  ++committed_steps_;
  for (auto next = running_.begin(); next != running_.end();) {
    RetireIfDone(next++);
  }
}

std::vector<Guide*> Batcher::Guides() const {
  std::vector<Guide*> guides;
  for (Running* running : steps_.front().streams) {
    guides.push_back(running->sequence.guide());
  }
  return guides;
}

EngineLoad Batcher::load() const {
  return {.waiting_requests = static_cast<int>(waiting_.size()),
          .running_requests = static_cast<int>(running_.size()),
          .free_kv_tokens = int64_t{cache_.available()} * kPageTokens,
          .steps = committed_steps_,
          .preemptions = preemptions_};
}

// Stops at the first stream that is short of pages. The younger requests then
// sit the step out, which lets the next plan preempt them.
void Batcher::Fill() {
  if (!MakeWayForOldest()) return;
  auto stop = running_.begin();
  for (; stop != running_.end(); ++stop) {
    Running& running = stop->second;
    if (running.sequence.ended() || !running.decoding) continue;
    if (!PlanDecode(running)) break;
  }
  if (stop == running_.end() && std::exchange(may_admit_, false)) {
    AdmitWaiting();
  }

  std::vector<Running*> prompts;
  for (auto next = running_.begin(); next != stop; ++next) {
    Running& running = next->second;
    if (running.sequence.ended() || running.decoding) continue;
    PlanRestore(running);
    if (!running.lease.restoring()) prompts.push_back(&running);
  }
  if (!prompts.empty()) PlanPrompts(prompts);
}

bool Batcher::PlanDecode(Running& running) {
  const Sequence& sequence = running.sequence;
  const int unseen = InFlight(running) ? running.most_emitted : 0;
  // The stream in flight emits at least one token, which may be all it takes.
  if (unseen > 0 && Length(sequence) + 1 == sequence.final_length()) {
    return true;
  }

  // Trees give way near the end of the context, so they need no room past it.
  const int longest = Length(sequence) + unseen;
  const int max_depth = sequence.request().disable_speculation
                            ? 0
                            : std::max(context_ - 1 - longest, 0);
  Stream stream;
  const int depth = ChooseTree(speculation_, max_depth, stream);
  if (!Reserve(running, longest + depth)) return false;
  AddStream(running, stream, depth);
  return true;
}

bool Batcher::Reserve(Running& running, int tokens) {
  while (cache_.available() < PagesFor(tokens) - running.lease.size()) {
    if (&running == &running_.rbegin()->second || !PreemptYoungest()) {
      return false;
    }
  }
  cache_.Grow(running.lease, PagesFor(tokens));
  return true;
}

void Batcher::PlanRestore(Running& running) {
  const int tokens = cache_.Restore(running.lease, plan_);
  if (tokens == 0) return;
  running.prefilled += tokens;
  step_.prompts.emplace_back(&running, running.prefilled);
  Join(running);
}

// A prompt's last token is not in a chunk: it is the root of its first stream.
void Batcher::PlanPrompts(std::span<Running* const> prompts) {
  std::vector<Backlog> backlogs;
  for (const Running* running : prompts) {
    backlogs.push_back(
        {.position = running->prefilled,
         .tokens = Root(running->sequence) - running->prefilled});
  }
  StepRoom room = {.tokens = limits_.chunk_tokens,
                   .seconds = plan_.streams.empty() ? kPromptStepSeconds
                                                    : kStreamStepSeconds};
  if (!plan_.restores.empty()) room.seconds /= 2;
  const Work work = SizeChunks(backlogs, StreamWork(), room, cost_);

  for (size_t i = 0; i < prompts.size(); ++i) {
    Running& running = *prompts[i];
    if (backlogs[i].taken > 0) AddChunk(running, backlogs[i].taken);
    if (backlogs[i].taken < backlogs[i].tokens) continue;
    plan_.resets.push_back(
        {.slot = running.lease.slot(),
         .cursor = {.position = running.prefilled,
                    .token = running.sequence.tokens().back()}});
    if (running.sequence.adjusted()) {
      for (const auto& [token, state] : running.sequence.TokenStates()) {
        plan_.notes.push_back({running.lease.slot(), token, state});
      }
    }
    running.decoding = true;
    AddStream(running, Stream{}, /*depth=*/0);
  }
  if (!plan_.chunks.empty() && plan_.restores.empty() && plan_.scored.empty()) {
    step_.work = work;
  }
}

Work Batcher::StreamWork() const {
  const int streams = static_cast<int>(plan_.streams.size());
  Work work;
  for (int i = 0; i < streams; ++i) {
    work.Add(std::min(plan_.streams[i].budget + 1, limits_.tree_rows / streams),
             Root(step_.streams[i]->sequence));
  }
  return work;
}

void Batcher::AddChunk(Running& running, int tokens) {
  const auto first = running.sequence.tokens().begin() + running.prefilled;
  plan_.chunks.push_back({.slot = running.lease.slot(),
                          .position = running.prefilled,
                          .tokens = tokens});
  if (const std::optional<int> top = running.sequence.scoring()) {
    std::vector<int32_t>& next = plan_.scored_tokens;
    plan_.scored.push_back({.chunk = plan_.chunks.back(),
                            .first = static_cast<int>(next.size()),
                            .top_logprobs = *top});
    next.insert(next.end(), first + 1, first + 1 + tokens);
    step_.scored.emplace_back(&running, plan_.chunks.back());
  }
  plan_.chunk_tokens.insert(plan_.chunk_tokens.end(), first, first + tokens);
  running.prefilled += tokens;
  step_.prompts.emplace_back(&running, running.prefilled);
  Join(running);
}

void Batcher::AddStream(Running& running, Stream stream, int depth) {
  const Request& request = running.sequence.request();
  stream.slot = running.lease.slot();
  stream.top_logprobs = request.logprobs.value_or(0);
  stream.sampling = request.sampling;
  stream.adjusted = running.sequence.adjusted();
  stream.min_length = running.sequence.min_length();
  plan_.masked |= running.sequence.guide() != nullptr;
  plan_.streams.push_back(stream);
  step_.streams.push_back(&running);
  running.most_emitted = depth + 1;
  Join(running);
}

void Batcher::Join(Running& running) {
  cache_.Prepare(running.lease, plan_);
  running.last_step = PlannedStep();
}

// Once a request that was passed is the oldest, those that passed it give way.
// False if that takes a pause, for their step to end.
bool Batcher::MakeWayForOldest() {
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

// Oldest first. A request that does not fit is passed only while older ones are
// what keeps it out.
void Batcher::AdmitWaiting() {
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

// Whether an older request is about to compute much of this one's prompt: at
// least half of what is left of its own. Waiting for that costs little.
bool Batcher::ShouldFollow(RequestId id, const Sequence& sequence) const {
  if (!cache_.shares_prefixes() || sequence.scoring()) return false;
  return std::any_of(
      running_.begin(), running_.lower_bound(id), [&](const auto& entry) {
        const Sequence& leader = entry.second.sequence;
        const int start = entry.second.computed;
        const int end = RoundUp((start + Length(leader)) / 2, kPageTokens);
        const auto agree = [&](int from, int to) {
          return std::equal(&sequence.tokens()[from], &sequence.tokens()[to],
                            &leader.tokens()[from]);
        };
        return start < end && end < Length(leader) && end < Length(sequence) &&
               leader.request().cache_salt == sequence.request().cache_salt &&
               agree(start, end) && agree(0, start);
      });
}

// The most pages that a newcomer could have if only the requests older than
// `before` were running. Each of those that can still grow is left a page, or
// the newcomer would often be preempted before its prefill had paid for itself.
int Batcher::Room(RequestId before) const {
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

KvCache::Hit Batcher::Find(const Sequence& sequence) const {
  // A page holds KV, but not the logits that came with it.
  if (sequence.scoring()) return {.demand = PagesFor(Length(sequence))};
  return cache_.Find(PrefixOf(sequence, Length(sequence)));
}

void Batcher::Admit(WaitingMap::iterator entry, KvCache::Hit hit) {
  auto waiting = waiting_.extract(entry);
  waiting.mapped().NoteCached(hit.tokens());
  const int cached = hit.device_tokens();
  Running running{.sequence = std::move(waiting.mapped()),
                  .lease = cache_.Open(slots_.Take(), std::move(hit)),
                  .prefilled = cached,
                  .computed = cached};
  cache_.Grow(running.lease, PagesFor(Length(running.sequence)));
  running_.emplace(waiting.key(), std::move(running));
}

bool Batcher::PreemptYoungest() {
  auto& [id, youngest] = *running_.rbegin();
  if (InFlight(youngest)) return false;
  ++preemptions_;
  Release(youngest);
  waiting_.emplace(id, std::move(youngest.sequence));
  running_.erase(std::prev(running_.end()));
  return true;
}

void Batcher::Advance(Running& running, int computed) {
  running.computed = computed;
  cache_.Publish(running.lease, PrefixOf(running.sequence, computed),
                 steps_.back().spare_pages);
}

void Batcher::RetireIfDone(RunningMap::iterator entry) {
  const Running& running = entry->second;
  if (!running.sequence.ended() || InFlight(running)) return;
  Release(running);
  running_.erase(entry);
}

void Batcher::Release(const Running& running) {
  slots_.Return(running.lease.slot());
  cache_.Close(running.lease);
  may_admit_ = true;
}

}  // namespace kdtree
