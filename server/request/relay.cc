#include "server/request/relay.h"

#include <iterator>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/limits.h"

namespace kdtree {
namespace {

template <typename T>
void MoveToEnd(std::vector<T>& from, std::vector<T>& to) {
  to.insert(to.end(), std::make_move_iterator(from.begin()),
            std::make_move_iterator(from.end()));
}

void Append(Delta next, Delta& joined) {
  joined.text += next.text;
  MoveToEnd(next.token_ids, joined.token_ids);
  MoveToEnd(next.logprobs, joined.logprobs);
  MoveToEnd(next.pass_tokens, joined.pass_tokens);
  MoveToEnd(next.prompt_logprobs, joined.prompt_logprobs);
  joined.finish = next.finish;
  joined.reasoning += next.reasoning;
  for (ToolCallDelta& call : next.tool_calls) {
    if (call.id.empty() && !joined.tool_calls.empty()) {
      joined.tool_calls.back().arguments += call.arguments;
    } else {
      joined.tool_calls.push_back(std::move(call));
    }
  }
}

}  // namespace

Relay::Relay(Mode mode, WorkerPool& senders, Send send,
             std::shared_ptr<RequestRecord> record)
    : mode_(mode),
      senders_(senders),
      send_(std::move(send)),
      record_(std::move(record)) {}

// The engine is always called with `mutex_` released, as it may call back.
void Relay::Start(Engine& engine, Request request) {
  const RequestId id = engine.Submit(std::move(request), shared_from_this());
  std::unique_lock lock(mutex_);
  engine_ = &engine;
  id_ = id;
  const absl::Status earlier_cancel = error_;
  lock.unlock();
  if (!earlier_cancel.ok()) engine.Cancel(id, earlier_cancel);
}

void Relay::Sent() {
  const std::lock_guard lock(mutex_);
  sending_ = false;
  PostFlushLocked();
}

void Relay::Cancel(const absl::Status& why) {
  std::unique_lock lock(mutex_);
  if (!FailLocked(why) || engine_ == nullptr) return;
  lock.unlock();
  engine_->Cancel(id_, why);
}

bool Relay::ended() const {
  const std::lock_guard lock(mutex_);
  return EndedLocked();
}

void Relay::OnAdmission(const Usage& usage) {
  const std::lock_guard lock(mutex_);
  if (record_) record_->NoteAdmission(usage, progress_);
}

void Relay::OnDelta(Delta delta) {
  std::unique_lock lock(mutex_);
  if (EndedLocked()) return;
  if (mode_ == Mode::kStream &&
      unsent_.token_ids.size() + delta.token_ids.size() > kMaxUnsentTokens) {
    lock.unlock();
    Cancel(absl::ResourceExhaustedError(
        absl::StrCat("the client fell more than ", kMaxUnsentTokens,
                     " tokens behind in reading its stream")));
    return;
  }
  if (record_) record_->NoteDelta(delta, progress_);
  finished_ = delta.finish.has_value();
  Append(std::move(delta), unsent_);
  PostFlushLocked();
}

void Relay::OnError(absl::Status error) {
  const std::lock_guard lock(mutex_);
  FailLocked(error);
}

bool Relay::EndedLocked() const { return finished_ || !error_.ok(); }

bool Relay::FailLocked(const absl::Status& error) {
  if (EndedLocked()) return false;
  if (record_) record_->NoteFailure(error.code());
  error_ = error;
  unsent_ = {};
  PostFlushLocked();
  return true;
}

void Relay::PostFlushLocked() {
  const bool has_news = !unsent_.token_ids.empty() || !unsent_.text.empty();
  const bool due = EndedLocked() || (mode_ == Mode::kStream && has_news);
  if (sending_ || !due) return;
  sending_ = true;
  senders_.Post([self = shared_from_this()] { self->Flush(); });
}

void Relay::Flush() {
  std::unique_lock lock(mutex_);
  absl::StatusOr<Delta> next = std::exchange(unsent_, {});
  if (!error_.ok()) next = error_;
  lock.unlock();
  send_(next);
}

}  // namespace kdtree
