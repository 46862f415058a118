#include "tests/server/fake_engine.h"

#include <chrono>
#include <utility>

#include "base/check.h"
#include "engine/grammar/compiler.h"
#include "engine/schedule/sequence.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

class Forwarder final : public Listener {
 public:
  Forwarder(FakeEngine& engine, RequestId id) : engine_(engine), id_(id) {}

  void OnDelta(Delta delta) override { engine_.Emit(id_, std::move(delta)); }
  void OnError(absl::Status error) override { engine_.Cancel(id_, error); }

 private:
  FakeEngine& engine_;
  const RequestId id_;
};

}  // namespace

FakeEngine::FakeEngine(bool has_tokenizer)
    : has_tokenizer_(has_tokenizer),
      info_{.vocab_size = kVocabSize,
            .max_model_len = kContext,
            .max_num_seqs = 4,
            .kv_cache_tokens = 4096,
            .device = "fake",
            .speculation = {Speculation::Kind::kTree, 16},
            .default_sampling = {.temperature = 0.5f,
                                 .top_p = 0.75f,
                                 .top_k = 40},
            .chat_format = ChatFormat::kK26,
            .step_timeout = std::chrono::seconds(1)} {}

const Tokenizer* FakeEngine::tokenizer() const {
  const auto lock = LockWhen([this] { return !tokenizer_held_; });
  return has_tokenizer_ ? &ByteTokenizer() : nullptr;
}

GrammarCompiler* FakeEngine::grammars() const {
  static GrammarCompiler compiler(ByteTokenizer(), kVocabSize);
  return has_tokenizer_ ? &compiler : nullptr;
}

RequestId FakeEngine::Submit(Request request,
                             std::shared_ptr<Listener> listener) {
  std::unique_lock lock(mutex_);
  const RequestId id = requests_.size();
  requests_.push_back(std::move(request));
  open_[id] = std::move(listener);
  changed_.notify_all();
  lock.unlock();
  if (on_submit) on_submit(id);
  return id;
}

void FakeEngine::Cancel(RequestId id, absl::Status why) {
  std::unique_lock lock(mutex_);
  const auto ended = open_.extract(id);
  if (ended.empty()) return;
  cancelled_[id] = why;
  changed_.notify_all();
  lock.unlock();
  ended.mapped()->OnError(std::move(why));
}

EngineLoad FakeEngine::load() const {
  const std::lock_guard lock(mutex_);
  return {.waiting_requests = waiting_requests_};
}

absl::Status FakeEngine::health() const {
  const std::lock_guard lock(mutex_);
  return health_;
}

bool FakeEngine::Emit(RequestId id, Delta delta) {
  std::unique_lock lock(mutex_);
  if (!open_.contains(id)) return false;
  const std::shared_ptr<Listener> listener = open_[id];
  if (delta.finish) open_.erase(id);
  changed_.notify_all();
  lock.unlock();
  listener->OnDelta(std::move(delta));
  return true;
}

void FakeEngine::Play(RequestId id, const std::string& output,
                      const std::function<bool(size_t)>& ends_run) {
  Request request = AwaitRequest(id);
  request.constraint = nullptr;  // This model says what it likes.
  Sequence sequence(std::move(request), std::make_shared<Forwarder>(*this, id),
                    tokenizer(), tokenizer()->end_tokens());
  const std::vector<int32_t> tokens =
      tokenizer()->Encode(output, Markers::kParse).value();
  std::vector<Choice> run;
  for (size_t count = 0; const int32_t token : tokens) {
    run.push_back({.chosen = {token, -0.5f}});
    for (int i = 0; i < kMaxTopTokens; ++i) {
      run.back().top[i] = {token + i, -0.5f - i};
    }
    if (ends_run(++count) || count == tokens.size()) {
      sequence.Commit(std::exchange(run, {}));
    }
  }
}

void FakeEngine::Break(const absl::Status& error) {
  for (const RequestId id : open_requests()) Cancel(id, error);
  const std::lock_guard lock(mutex_);
  health_ = error;
}

void FakeEngine::SetWaitingRequests(int count) {
  const std::lock_guard lock(mutex_);
  waiting_requests_ = count;
}

void FakeEngine::HoldTokenizer(bool held) {
  const std::lock_guard lock(mutex_);
  tokenizer_held_ = held;
  changed_.notify_all();
}

Request FakeEngine::AwaitRequest(RequestId id) const {
  const auto lock = LockWhen([&] { return id < requests_.size(); });
  return requests_[id];
}

absl::Status FakeEngine::AwaitCancel(RequestId id) const {
  const auto lock = LockWhen([&] { return cancelled_.contains(id); });
  return cancelled_.at(id);
}

void FakeEngine::AwaitIdle() const {
  const auto lock = LockWhen([this] { return open_.empty(); });
}

size_t FakeEngine::submitted() const {
  const std::lock_guard lock(mutex_);
  return requests_.size();
}

std::vector<RequestId> FakeEngine::open_requests() const {
  const std::lock_guard lock(mutex_);
  std::vector<RequestId> ids;
  ids.reserve(open_.size());
  for (const auto& [id, listener] : open_) ids.push_back(id);
  return ids;
}

std::unique_lock<std::mutex> FakeEngine::LockWhen(
    const std::function<bool()>& ready) const {
  std::unique_lock lock(mutex_);
  CHECK(changed_.wait_for(lock, std::chrono::minutes(1), ready));
  return lock;
}

Delta TextDelta(const std::string& text) {
  Delta delta = {.text = text};
  for (const unsigned char byte : text) delta.token_ids.push_back(byte);
  return delta;
}

Delta LastDelta(const std::string& text) {
  Delta delta = TextDelta(text);
  delta.finish = Finish{.reason = FinishReason::kLength};
  return delta;
}

}  // namespace kdtree
