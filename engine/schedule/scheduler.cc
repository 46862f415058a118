#include "engine/schedule/scheduler.h"

#include <algorithm>

#include "base/status.h"
#include "engine/schedule/tree_masks.h"
#include "kernels/ops.h"

namespace kdtree {
namespace {

StepReport Outline(const StepPlan& plan) {
  const auto streams = static_cast<int>(plan.streams.size());
  StepReport report = {
      .prompt_tokens = static_cast<int>(plan.chunk_tokens.size()),
      .streams = streams,
      .draft_rows = plan.TreeRows() - streams};
  if (report.draft_rows == 0) return report;
  for (const Stream& stream : plan.streams) report.drafts += stream.budget > 0;
  return report;
}

// Such a step has more launches than a GPU's queue holds, so launching it waits
// for much of it to run. The tokens of the step before must not wait too.
bool IsSlowToLaunch(const StepPlan& plan) {
  constexpr size_t kManyRestores = 256;  // Each takes up to two copies.
  return std::ssize(plan.chunk_tokens) > kSameBitsRows ||
         plan.restores.size() > kManyRestores;
}

}  // namespace

Scheduler::Scheduler(Config config, std::unique_ptr<StepRunner> runner)
    : config_(std::move(config)),
      runner_(std::move(runner)),
      speculator_(config_.limits, config_.speculation),
      batcher_(config_.info, config_.limits, config_.cache, config_.prices),
      load_(batcher_.load()),
      thread_([this] { Close(Serve()); }) {}

Scheduler::~Scheduler() {
  {
    const std::lock_guard lock(mutex_);
    health_.Update(absl::UnavailableError("the server is shutting down"));
  }
  wake_.notify_one();
  thread_.join();
}

const Tokenizer* Scheduler::tokenizer() const {
  return config_.tokenizer ? &*config_.tokenizer : nullptr;
}

RequestId Scheduler::Submit(Request request,
                            std::shared_ptr<Listener> listener) {
  Sequence sequence(std::move(request), std::move(listener), tokenizer(),
                    config_.end_tokens);
  std::unique_lock lock(mutex_);
  const RequestId id = next_id_++;
  if (const absl::Status health = health_; !health.ok()) {
    lock.unlock();
    sequence.Fail(health);
    return id;
  }
  arrivals_.emplace_back(id, std::move(sequence));
  wake_.notify_one();
  return id;
}

void Scheduler::Cancel(RequestId id, absl::Status why) {
  const std::lock_guard lock(mutex_);
  if (!health_.ok()) return;
  cancels_.emplace_back(id, std::move(why));
  wake_.notify_one();
}

EngineLoad Scheduler::load() const {
  const std::lock_guard lock(mutex_);
  EngineLoad load = load_;
  load.waiting_requests += static_cast<int>(arrivals_.size());
  return load;
}

// The first Submit publishes it to the scheduler's thread.
void Scheduler::WatchSteps(std::function<void(const StepReport&)> watcher) {
  watcher_ = std::move(watcher);
}

absl::Status Scheduler::health() const {
  const std::lock_guard lock(mutex_);
  return health_.ok() ? runner_->health() : health_;
}

// The device has the next step queued while the host commits the last.
absl::Status Scheduler::Serve() {
  while (true) {
    const absl::Status open = Receive();
    const bool step_in_flight = batcher_.uncommitted_steps() > 0;
    const std::optional<StepPlan> plan = open.ok() ? Plan() : std::nullopt;
    const bool deferred = plan && IsSlowToLaunch(*plan);
    if (plan && !deferred) runner_->Launch(*plan);
    if (step_in_flight) RETURN_IF_ERROR(Commit());
    if (deferred) runner_->Launch(*plan);
    if (plan && plan->masked) RETURN_IF_ERROR(Constrain());
    RETURN_IF_ERROR(open);
  }
}

// Sleeps while there is nothing to do. Fails once the engine is shutting down.
absl::Status Scheduler::Receive() {
  std::unique_lock lock(mutex_);
  TakeArrivalsLocked();
  while (batcher_.idle() && cancels_.empty() && health_.ok()) {
    wake_.wait(lock);
    TakeArrivalsLocked();
  }
  auto cancels = std::exchange(cancels_, {});
  absl::Status health = health_;
  lock.unlock();

  for (auto& [id, why] : cancels) batcher_.Cancel(id, std::move(why));
  return health;
}

std::optional<StepPlan> Scheduler::Plan() {
  std::optional<StepPlan> plan = batcher_.Plan();
  if (plan) {
    speculator_.Shape(*plan);
    reports_.push_back(Outline(*plan));
  }
  return plan;
}

// Waits for the oldest step in flight, and hands out its tokens.
absl::Status Scheduler::Commit() {
  ASSIGN_OR_RETURN(const StepResult result, runner_->Collect());
  speculator_.Observe(result, runner_->drafts(), runner_->step_seconds());
  Report(result);
  batcher_.Commit(result, runner_->step_seconds(), runner_->scores());
  return absl::OkStatus();
}

// The step before has been committed, so each guide stands at its tree's root.
absl::Status Scheduler::Constrain() {
  ASSIGN_OR_RETURN(const std::span<const Tree> trees, runner_->AwaitTrees());
  runner_->Constrain(
      MaskTrees(batcher_.Guides(), trees, config_.info.vocab_size));
  return absl::OkStatus();
}

void Scheduler::Report(const StepResult& result) {
  StepReport report = std::move(reports_.front());
  reports_.pop_front();
  if (!watcher_) return;
  report.seconds = runner_->step_seconds();
  for (const std::span<const Choice> run : result) {
    const size_t depth = run.size() - 1;
    report.accepted.resize(std::max(report.accepted.size(), depth));
    for (size_t i = 0; i < depth; ++i) ++report.accepted[i];
  }
  watcher_(report);
}

void Scheduler::Close(const absl::Status& why) {
  std::unique_lock lock(mutex_);
  health_ = why;
  TakeArrivalsLocked();
  lock.unlock();

  batcher_.Close(why);
  lock.lock();
  load_ = batcher_.load();
}

void Scheduler::TakeArrivalsLocked() {
  for (auto& [id, sequence] : arrivals_) batcher_.Add(id, std::move(sequence));
  arrivals_.clear();
  load_ = batcher_.load();
}

}  // namespace kdtree
