// kdtree-server with its real front ends and scheduler, and in place of a GPU a
// clock that ends a step every 25 ms. A load test's figures are then known in
// advance, and any delay is the host's. Of --model it reads only the tokenizer.

#include <chrono>
#include <deque>
#include <thread>
#include <variant>

#include "base/status.h"
#include "engine/schedule/pages.h"
#include "engine/schedule/scheduler.h"
#include "server/flags.h"
#include "server/lifecycle.h"

namespace kdtree {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kStepTime(25);
constexpr int kContext = 4096;

// Gives every stream one "a" a step.
class PacedRunner final : public StepRunner {
 public:
  explicit PacedRunner(int32_t token) : choice_{.chosen = {.token = token}} {}

  void Launch(const StepPlan& plan) override {
    busy_until_ = std::max(busy_until_, Clock::now()) + kStepTime;
    steps_.push_back({.end = busy_until_, .streams = plan.streams.size()});
  }

  absl::StatusOr<StepResult> Collect() override {
    const Step step = steps_.front();
    steps_.pop_front();
    std::this_thread::sleep_until(step.end);
    return StepResult(step.streams, std::span(&choice_, 1));
  }

  double step_seconds() const override {
    return std::chrono::duration<double>(kStepTime).count();
  }
  std::span<const DraftRecord> drafts() const override { return {}; }

 private:
  struct Step {
    Clock::time_point end;
    size_t streams = 0;
  };

  const Choice choice_;
  std::deque<Step> steps_;
  Clock::time_point busy_until_;
};

absl::StatusOr<std::unique_ptr<Engine>> StartPaced(
    const EngineOptions& options) {
  ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(options.model));
  ASSIGN_OR_RETURN(const auto a, tokenizer.Encode("a", Markers::kAsText));
  const int slots = options.max_num_seqs;
  return std::make_unique<Scheduler>(
      Scheduler::Config{.info = {.vocab_size = tokenizer.size(),
                                 .max_model_len = kContext,
                                 .max_num_seqs = slots,
                                 .kv_cache_tokens = int64_t{slots} * kContext,
                                 .device = "a clock",
                                 .speculation = {Speculation::Kind::kOff},
                                 .chat_format = ChatFormat::kK2Instruct},
                        .limits = {.slots = slots,
                                   .tree_rows = slots,
                                   .chunk_tokens = kContext,
                                   .pages_per_slot = PagesFor(kContext)},
                        .tokenizer = tokenizer,
                        .prices = {1e-9, 1e-9, 1e-12, 1e-12}},
      std::make_unique<PacedRunner>(a.front()));
}

}  // namespace
}  // namespace kdtree

int main(int argc, char** argv) {
  const auto flags = kdtree::ParseFlags(argc, argv);
  const auto* options = std::get_if<kdtree::ServerOptions>(&flags);
  if (options == nullptr) return *std::get_if<int>(&flags);
  return kdtree::RunServer(*options, kdtree::StartPaced);
}
