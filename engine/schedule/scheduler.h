#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/schedule/batcher.h"
#include "engine/schedule/sequence.h"
#include "engine/schedule/speculator.h"
#include "engine/step/plan.h"
#include "engine/text/tokenizer.h"

namespace kdtree {

// The engine: one thread that keeps a StepRunner busy. Other threads only leave
// it messages, which it reads between steps.
class Scheduler final : public Engine {
 public:
  struct Config {
    ModelInfo info;
    StepLimits limits;  // The runner's.
    std::optional<Tokenizer> tokenizer;
    std::vector<int32_t> end_tokens;
    CacheOptions cache;
    PrefillCost::Prices prices = {};  // A first guess.
    SpeculationSetup speculation;
    std::shared_ptr<GrammarCompiler> grammars;
  };

  Scheduler(Config config, std::unique_ptr<StepRunner> runner);
  ~Scheduler() override;

  const ModelInfo& info() const override { return config_.info; }
  const Tokenizer* tokenizer() const override;
  GrammarCompiler* grammars() const override { return config_.grammars.get(); }
  RequestId Submit(Request request,
                   std::shared_ptr<Listener> listener) override;
  void Cancel(RequestId id, absl::Status why) override;
  EngineLoad load() const override;
  void WatchSteps(std::function<void(const StepReport&)> watcher) override;
  absl::Status health() const override;

 private:
  // Runs steps until one fails or the engine shuts down, and says which.
  absl::Status Serve();

  // The parts of one turn of its loop.
  absl::Status Receive();
  std::optional<StepPlan> Plan();
  absl::Status Commit();
  absl::Status Constrain();

  void Report(const StepResult& result);
  void Close(const absl::Status& why);
  void TakeArrivalsLocked();

  const Config config_;
  const std::unique_ptr<StepRunner> runner_;
  // Like the runner, these are for `thread_` alone.
  Speculator speculator_;
  Batcher batcher_;
  std::deque<StepReport> reports_;  // Of the steps in flight, as planned.
  std::function<void(const StepReport&)> watcher_;

  // Guards what follows. It is never held while a listener runs.
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  RequestId next_id_ = 1;
  std::vector<std::pair<RequestId, Sequence>> arrivals_;
  std::vector<std::pair<RequestId, absl::Status>> cancels_;
  EngineLoad load_;  // The batcher's, when arrivals were last taken.
  absl::Status health_;

  std::thread thread_;
};

}  // namespace kdtree
