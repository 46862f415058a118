#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace kdtree {

// An engine whose steps the test takes by hand. Ids count from 0 in the order
// of Submit. Each Await aborts the test if it is kept waiting for a minute.
class FakeEngine final : public Engine {
 public:
  // Its tokenizer has a token for each byte, then the special ones.
  static constexpr int kVocabSize = 512;
  static constexpr int kImEnd = 256;
  static constexpr int kContext = 1000;

  explicit FakeEngine(bool has_tokenizer = true);

  const ModelInfo& info() const override { return info_; }
  const Tokenizer* tokenizer() const override;
  GrammarCompiler* grammars() const override;
  RequestId Submit(Request request,
                   std::shared_ptr<Listener> listener) override;
  void Cancel(RequestId id, absl::Status why) override;
  EngineLoad load() const override;
  void WatchSteps(std::function<void(const StepReport&)>) override {}
  absl::Status health() const override;

  // Runs inside each Submit. Set it before the first.
  std::function<void(RequestId)> on_submit;

  // False if the request has ended.
  bool Emit(RequestId id, Delta delta);

  // Answers with the tokens of `output`, through the real commit routine.
  // `ends_run(n)` says whether a pass ends with the nth token.
  void Play(
      RequestId id, const std::string& output,
      const std::function<bool(size_t)>& ends_run = [](size_t) {
        return true;
      });

  // Fails health and every open request.
  void Break(const absl::Status& error);

  void SetWaitingRequests(int count);

  // While held, tokenizer() blocks, as if tokenising took very long.
  void HoldTokenizer(bool held);

  Request AwaitRequest(RequestId id) const;
  absl::Status AwaitCancel(RequestId id) const;
  void AwaitIdle() const;

  size_t submitted() const;
  std::vector<RequestId> open_requests() const;

 private:
  std::unique_lock<std::mutex> LockWhen(
      const std::function<bool()>& ready) const;

  const bool has_tokenizer_;
  const ModelInfo info_;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::vector<Request> requests_;
  std::map<RequestId, std::shared_ptr<Listener>> open_;
  std::map<RequestId, absl::Status> cancelled_;
  absl::Status health_;
  int waiting_requests_ = 0;
  bool tokenizer_held_ = false;
};

// One token for each byte of `text`.
Delta TextDelta(const std::string& text);

// The same, ending the answer.
Delta LastDelta(const std::string& text);

}  // namespace kdtree
