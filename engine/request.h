// One generation request, and what comes back for it.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/sampling.h"

namespace kdtree {

using RequestId = uint64_t;

struct Constraint;

// How to read an answer that is an assistant's turn in a chat.
struct ReplyOptions {
  bool starts_in_reasoning = false;  // The prompt ends with "<think>".
  int first_call_number = 0;         // Above all those in the prompt's ids.
  // The answer ends after this many, or, if it is 0, where one would begin.
  int max_tool_calls = std::numeric_limits<int>::max();
};

struct Request {
  std::vector<int32_t> prompt;  // Not empty; every id is in the vocabulary.
  Sampling sampling;
  std::map<int32_t, float> logit_bias;  // By token, in the vocabulary.

  int max_tokens = 0;  // At least 1, and fits the context with the prompt.
  int min_tokens = 0;  // No end or stop token is chosen among this many.
  std::vector<std::string> stop;  // None is empty. Needs a tokenizer.
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;

  // If set, report each token's log-probability and this many alternatives, at
  // most kMaxTopTokens.
  std::optional<int> logprobs;
  // Likewise for the prompt. None of it is then taken from the cache.
  std::optional<int> prompt_logprobs;

  bool disable_speculation = false;
  std::string cache_salt;  // Only requests with the same salt share cached KV.

  std::optional<ReplyOptions> reply;  // Set for a chat. Needs a tokenizer.
  std::shared_ptr<const Constraint> constraint;  // Null for a free answer.
};

// Log-probabilities are the model's own: before any sampling option.
struct TokenLogprobs {
  ScoredToken chosen;
  std::vector<ScoredToken> top;  // Most likely first.
};

enum class FinishReason { kStop, kLength, kToolCalls };

// As OpenAI spells it.
inline const char* FinishReasonName(FinishReason reason) {
  if (reason == FinishReason::kToolCalls) return "tool_calls";
  return reason == FinishReason::kStop ? "stop" : "length";
}

struct Usage {
  int prompt_tokens = 0;
  int completion_tokens = 0;
  int cached_tokens = 0;
  int target_forwards = 0;  // Passes of the model that produced a token.
};

struct Finish {
  FinishReason reason = FinishReason::kStop;
  Usage usage;
};

// A piece of a tool call. Only the first piece has the id and the name.
struct ToolCallDelta {
  int index = 0;  // Among the calls of this answer.
  std::string id;
  std::string name;
  std::string arguments;
};

// What one pass added to an answer. The token that ends an answer is in
// `token_ids`, but an end token or stop string is never in `text`.
struct Delta {
  std::string text;  // Valid UTF-8; may lag behind the ids.
  std::vector<int32_t> token_ids;
  std::vector<TokenLogprobs> logprobs;  // One per id, if requested.
  std::optional<Finish> finish;
  std::string reasoning;                  // In a chat; valid UTF-8.
  std::vector<ToolCallDelta> tool_calls;  // In a chat; no index comes twice.
  // How many ids each pass gave. Joined deltas hold several passes.
  std::vector<int32_t> pass_tokens;
  // In the first delta, if requested: for each token of the prompt but its
  // first.
  std::vector<TokenLogprobs> prompt_logprobs;
};

// Receives one request's answer. It ends exactly once: with a delta that has
// `finish`, or with OnError. Calls come one at a time, on the scheduler's
// thread or from within Submit, so they must not block. They may call Cancel.
class Listener {
 public:
  virtual ~Listener() = default;
  // When the request first leaves the queue, with what is known of its prompt.
  virtual void OnAdmission(const Usage& /*usage*/) {}
  virtual void OnDelta(Delta delta) = 0;
  virtual void OnError(absl::Status error) = 0;
};

}  // namespace kdtree
