#include "engine/schedule/batcher.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/check.h"
#include "engine/schedule/budget.h"
#include "engine/schedule/chunks.h"
#include "engine/schedule/pages.h"

namespace kdtree {

Batcher::Batcher(const ModelInfo& info, const StepLimits& limits,
                 const CacheOptions& cache, const PrefillCost::Prices& prices)
    : limits_(limits),
      speculation_(info.speculation),
      context_(info.max_model_len),
      cache_(static_cast<int>(info.kv_cache_tokens / kPageTokens), cache),
      roster_(limits.slots, cache_),
      cost_(prices) {
  CHECK(PagesFor(context_) <=
        std::min(cache_.available(), limits.pages_per_slot));
}

void Batcher::Close(const absl::Status& why) {
  for (const Step& step : steps_) cache_.Free(step.spare_pages);
  roster_.Close(why);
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
  if (step.prompts.empty()) decode_seconds_ = seconds;
  for (const auto& [running, end] : step.prompts) Advance(*running, end);
  for (const auto& [running, chunk] : step.scored) {
    running->sequence.NoteScores(chunk.position, scores.first(chunk.tokens));
    scores = scores.subspan(chunk.tokens);
  }
  for (size_t i = 0; i < result.size(); ++i) {
    Running& running = *step.streams[i];
    running.sequence.Commit(result[i]);
    Advance(running, running.sequence.root());
  }
  cache_.Free(step.spare_pages);
  if (!step.prompts.empty() || !step.spare_pages.empty()) {
    roster_.NoteCacheChange();
  }
  steps_.pop_front();
  roster_.EndStep();
}

std::vector<Guide*> Batcher::Guides() const {
  std::vector<Guide*> guides;
  for (Running* running : steps_.front().streams) {
    guides.push_back(running->sequence.guide());
  }
  return guides;
}

// Stops at the first stream that is short of pages. The younger requests then
// sit the step out, which lets the next plan preempt them.
void Batcher::Fill() {
  if (!roster_.MakeWayForOldest()) return;
  Roster::RunningMap& all = roster_.running();
  auto stop = all.begin();
  for (; stop != all.end(); ++stop) {
    Running& running = stop->second;
    if (running.sequence.ended() || !running.decoding) continue;
    if (!PlanDecode(running)) break;
  }
  if (stop == all.end()) roster_.AdmitWaiting();

  std::vector<Running*> restoring;
  std::vector<Running*> prompts;
  for (auto next = all.begin(); next != stop; ++next) {
    Running& running = next->second;
    if (running.sequence.ended() || running.decoding) continue;
    (running.lease.restoring() ? restoring : prompts).push_back(&running);
  }
  // A step ends with its copies, so a short one takes only what it can hide.
  std::optional<double> seconds;
  if (prompts.empty() && !plan_.streams.empty()) seconds = decode_seconds_;
  for (Running* running : restoring) PlanRestore(*running, seconds);
  if (!prompts.empty()) PlanPrompts(prompts);
}

bool Batcher::PlanDecode(Running& running) {
  const Sequence& sequence = running.sequence;
  const int unseen = roster_.InFlight(running) ? running.most_emitted : 0;
  // The stream in flight emits at least one token, which may be all it takes.
  if (unseen > 0 && sequence.length() + 1 == sequence.final_length()) {
    return true;
  }

  // Trees give way near the end of the context, so they need no room past it.
  const int longest = sequence.length() + unseen;
  const int max_depth = sequence.request().disable_speculation
                            ? 0
                            : std::max(context_ - 1 - longest, 0);
  Stream stream;
  const int depth = ChooseTree(speculation_, max_depth, stream);
  if (!roster_.Reserve(running, longest + depth)) return false;
  AddStream(running, stream, depth);
  return true;
}

void Batcher::PlanRestore(Running& running, std::optional<double> seconds) {
  const int tokens = cache_.Restore(running.lease, plan_, seconds);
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
         .tokens = running->sequence.root() - running->prefilled});
  }
  StepRoom room = {.tokens = limits_.chunk_tokens,
                   .seconds = plan_.streams.empty() ? kPromptStepSeconds
                                                    : kStreamStepSeconds};
  if (!plan_.restores.empty()) room.seconds /= 2;
  const Work work = SizeChunks(backlogs, StreamWork(), room, cost_);

  for (size_t i = 0; i < prompts.size(); ++i) {
    Running& running = *prompts[i];
    if (backlogs[i].taken > 0) AddChunk(running, backlogs[i].taken);
    if (backlogs[i].taken == backlogs[i].tokens) StartDecoding(running);
  }
  if (!plan_.chunks.empty() && plan_.restores.empty() && plan_.scored.empty()) {
    step_.work = work;
  }
}

void Batcher::StartDecoding(Running& running) {
  const Sequence& sequence = running.sequence;
  const int32_t slot = running.lease.slot();
  plan_.resets.push_back({.slot = slot,
                          .cursor = {.position = running.prefilled,
                                     .token = sequence.tokens().back()}});
  if (sequence.adjusted()) {
    for (const auto& [token, state] : sequence.TokenStates()) {
      plan_.notes.push_back({slot, token, state});
    }
  }
  running.decoding = true;
  AddStream(running, Stream{}, /*depth=*/0);
}

Work Batcher::StreamWork() const {
  const int streams = static_cast<int>(plan_.streams.size());
  Work work;
  for (int i = 0; i < streams; ++i) {
    work.Add(std::min(plan_.streams[i].budget + 1, limits_.tree_rows / streams),
             step_.streams[i]->sequence.root());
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
  running.last_step = roster_.committed_steps() + uncommitted_steps();
}

void Batcher::Advance(Running& running, int computed) {
  running.computed = computed;
  cache_.Publish(running.lease, running.sequence.prefix(computed),
                 steps_.back().spare_pages);
}

}  // namespace kdtree
