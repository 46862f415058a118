#include "engine/schedule/sequence.h"

#include <algorithm>
#include <utility>

namespace kdtree {
namespace {

TokenLogprobs LogprobsOf(const Choice& choice, int alternatives) {
  return {.chosen = choice.chosen,
          .top = {choice.top, choice.top + alternatives}};
}

}  // namespace

Sequence::Sequence(Request request, std::shared_ptr<Listener> listener,
                   const Tokenizer* tokenizer,
                   std::span<const int32_t> end_tokens)
    : request_(std::move(request)),
      listener_(std::move(listener)),
      tokens_(std::move(request_.prompt)),
      stop_tokens_(std::move(request_.stop_token_ids)),
      usage_{.prompt_tokens = static_cast<int>(tokens_.size())} {
  if (!request_.ignore_eos) {
    stop_tokens_.insert(stop_tokens_.end(), end_tokens.begin(),
                        end_tokens.end());
  }
  std::ranges::sort(stop_tokens_);
  if (tokenizer != nullptr) {
    parser_.emplace(*tokenizer, std::move(request_.stop), request_.reply);
  }
  if (request_.constraint) guide_.emplace(request_.constraint);
}

bool Sequence::adjusted() const {
  const Sampling& sampling = request_.sampling;
  return sampling.frequency_penalty != 0 || sampling.presence_penalty != 0 ||
         sampling.repetition_penalty != 1 || !request_.logit_bias.empty() ||
         length() < min_length();
}

Sequence::States Sequence::TokenStates() const {
  States states;
  for (const int32_t token : tokens().first(usage_.prompt_tokens)) {
    states[token].in_prompt = 1;
  }
  for (const int32_t token : tokens().subspan(usage_.prompt_tokens)) {
    ++states[token].emitted;
  }
  for (const auto& [token, bias] : request_.logit_bias)
    states[token].bias = bias;
  for (const int32_t token : stop_tokens_) states[token].stops = 1;
  return states;
}

void Sequence::NoteScores(int position, std::span<const Choice> scores) {
  prompt_logprobs_.resize(position);
  for (const Choice& score : scores) {
    prompt_logprobs_.push_back(LogprobsOf(score, *request_.prompt_logprobs));
  }
}

void Sequence::Commit(std::span<const Choice> run) {
  if (ended()) return;
  ++usage_.target_forwards;
  Delta delta = {.pass_tokens = {0},
                 .prompt_logprobs = std::exchange(prompt_logprobs_, {})};
  delta.token_ids.reserve(run.size());
  for (const Choice& choice : run) {
    if (guide_ && !guide_->Push(choice.chosen.token)) {
      return End(absl::InvalidArgumentError(
          "the answer cannot be continued so that it fits its schema"));
    }
    if (const std::optional<FinishReason> reason = Append(choice, delta)) {
      if (parser_) parser_->Flush(delta);
      delta.finish = Finish{.reason = *reason, .usage = usage_};
      End(std::move(delta));
      return;
    }
  }
  listener_->OnDelta(std::move(delta));
}

void Sequence::Fail(absl::Status error) {
  if (!ended()) End(std::move(error));
}

std::optional<FinishReason> Sequence::Append(const Choice& choice,
                                             Delta& delta) {
  const int32_t token = choice.chosen.token;
  tokens_.push_back(token);
  ++usage_.completion_tokens;
  delta.token_ids.push_back(token);
  ++delta.pass_tokens.back();
  if (request_.logprobs) {
    delta.logprobs.push_back(LogprobsOf(choice, *request_.logprobs));
  }

  if (std::ranges::binary_search(stop_tokens_, token) ||
      (parser_ && parser_->Push(token, delta))) {
    return parser_ && parser_->called_tools() ? FinishReason::kToolCalls
                                              : FinishReason::kStop;
  }
  if (length() == final_length()) return FinishReason::kLength;
  return std::nullopt;
}

void Sequence::End(absl::StatusOr<Delta> last) {
  const std::shared_ptr<Listener> listener = std::exchange(listener_, nullptr);
  if (last.ok()) {
    listener->OnDelta(*std::move(last));
  } else {
    listener->OnError(last.status());
  }
}

}  // namespace kdtree
