#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/grammar/guide.h"
#include "engine/request.h"
#include "engine/schedule/page_pool.h"
#include "engine/text/reply_parser.h"
#include "kernels/batch.h"

namespace kdtree {

// A request and its answer so far. It knows nothing of steps or pages, so
// neither speculation nor preemption can change what a client sees.
class Sequence {
 public:
  // Without a tokenizer the answer has no text.
  Sequence(Request request, std::shared_ptr<Listener> listener,
           const Tokenizer* tokenizer, std::span<const int32_t> end_tokens);

  const Request& request() const { return request_; }

  // The prompt, then the output.
  std::span<const int32_t> tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int root() const { return length() - 1; }  // The newest token's position.

  // What the cache knows its first `count` tokens by.
  Prefix prefix(int count) const {
    return {request_.cache_salt, tokens().first(count)};
  }

  // The length at which the answer ends, unless it stops sooner.
  int final_length() const {
    return usage_.prompt_tokens + request_.max_tokens;
  }

  // The length below which no stop token may be chosen.
  int min_length() const { return usage_.prompt_tokens + request_.min_tokens; }

  // Whether an option adjusts its logits. Once false, it stays so.
  bool adjusted() const;

  // What those options need to know of tokens(), by token. Never empty.
  using States = std::unordered_map<int32_t, TokenState>;
  States TokenStates() const;

  // Null if the answer is free, or has ended.
  Guide* guide() { return guide_ && !ended() ? &*guide_ : nullptr; }

  // If its prompt is yet to be scored, with how many alternatives.
  std::optional<int> scoring() const {
    return usage_.target_forwards == 0 ? request_.prompt_logprobs
                                       : std::nullopt;
  }

  // Takes the scores of the prompt's rows from `position` on. After a
  // preemption they start again from 0.
  void NoteScores(int position, std::span<const Choice> scores);

  bool ended() const { return listener_ == nullptr; }

  // Says, at each admission, how many tokens the cache had. Usage reports the
  // first: after a preemption, the request finds what it computed itself.
  void NoteCached(int tokens) {
    if (std::exchange(admitted_, true)) return;
    usage_.cached_tokens = tokens;
    listener_->OnAdmission(usage_);
  }

  // Takes the tokens of one pass in turn, and sends them as one delta. What
  // follows the end of the answer is dropped.
  void Commit(std::span<const Choice> run);

  // Does nothing if the answer has ended.
  void Fail(absl::Status error);

 private:
  std::optional<FinishReason> Append(const Choice& choice, Delta& delta);
  void End(absl::StatusOr<Delta> last);

  Request request_;  // Its prompt and stops have moved into the members below.
  std::shared_ptr<Listener> listener_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> stop_tokens_;  // Sorted.
  std::optional<ReplyParser> parser_;
  std::optional<Guide> guide_;
  std::vector<TokenLogprobs> prompt_logprobs_;  // Until the first delta.
  Usage usage_;
  bool admitted_ = false;
};

}  // namespace kdtree
