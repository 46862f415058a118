#include "server/request/record.h"

#include <algorithm>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "server/limits.h"
#include "server/log.h"
#include "server/metrics.h"

namespace kdtree {
namespace {

// Whether a client's text can stand in the log, a header or JSON as it is.
bool IsPlainWord(std::string_view text) {
  return !text.empty() && text.size() <= kMaxRequestIdBytes &&
         std::ranges::all_of(text, [](char c) {
           return absl::ascii_isalnum(c) || absl::StrContains("-_.:/", c);
         });
}

std::string RandomId() {
  thread_local absl::BitGen bits;
  return absl::StrFormat("%016x%016x", absl::Uniform<uint64_t>(bits),
                         absl::Uniform<uint64_t>(bits));
}

double Seconds(RequestRecord::Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

RequestRecord::RequestRecord(const Arrival& arrival)
    : protocol_(arrival.protocol),
      peer_(arrival.peer),
      route_(IsPlainWord(arrival.route) ? arrival.route : "?"),
      id_(IsPlainWord(arrival.id) ? std::string(arrival.id) : RandomId()) {
  Metrics::Get().open_requests.Increment();
}

void RequestRecord::NoteAdmission(const Usage& usage, Progress& answer) {
  const double waited = Seconds(Clock::now() - arrival_);
  answer.prompt_tokens = usage.prompt_tokens;
  Metrics& metrics = Metrics::Get();
  metrics.queue_time.Observe(waited);
  metrics.cache_queries.Increment(usage.prompt_tokens);
  metrics.cache_hits.Increment(usage.cached_tokens);

  const std::lock_guard lock(mutex_);
  if (!queue_seconds_) queue_seconds_ = waited;
  usage_.prompt_tokens += usage.prompt_tokens;
  usage_.cached_tokens += usage.cached_tokens;
}

void RequestRecord::NoteDelta(const Delta& delta, Progress& answer) {
  const Clock::time_point now = Clock::now();
  const double elapsed = Seconds(now - arrival_);
  const auto tokens = static_cast<int>(delta.token_ids.size());
  Metrics& metrics = Metrics::Get();
  if (answer.tokens > 0) {
    metrics.time_between_passes.Observe(Seconds(now - answer.last_token));
  } else if (tokens > 0) {
    answer.first_token = now;
    metrics.time_to_first_token.Observe(elapsed);
    metrics.prompt_tokens.Increment(answer.prompt_tokens);
  }
  answer.last_token = now;
  answer.tokens += tokens;
  metrics.generation_tokens.Increment(tokens);

  const std::lock_guard lock(mutex_);
  if (!first_token_seconds_ && tokens > 0) first_token_seconds_ = elapsed;
  usage_.completion_tokens += tokens;
  usage_.target_forwards += static_cast<int>(delta.pass_tokens.size());
  if (!delta.finish) return;
  finish_ = FinishReasonName(delta.finish->reason);
  metrics.answers.Add({{"finished_reason", finish_}}).Increment();
  metrics.answer_time.Observe(elapsed);
  if (answer.tokens > 1) {
    metrics.time_per_token.Observe(Seconds(now - answer.first_token) /
                                   (answer.tokens - 1));
  }
}

void RequestRecord::NoteFailure(absl::StatusCode code) {
  const std::lock_guard lock(mutex_);
  if (code_ == absl::StatusCode::kOk) code_ = code;
}

void RequestRecord::End() {
  std::unique_lock lock(mutex_);
  const std::string status = absl::StatusCodeToString(code_);
  std::vector<LogField> fields = {{"id", id_},
                                  {"protocol", protocol_},
                                  {"peer", peer_},
                                  {"route", route_},
                                  {"status", status}};
  if (finish_ != nullptr) fields.push_back({"finish", finish_});
  if (queue_seconds_) {
    fields.insert(fields.end(),
                  {{"prompt_tokens", usage_.prompt_tokens},
                   {"cached_tokens", usage_.cached_tokens},
                   {"completion_tokens", usage_.completion_tokens},
                   {"passes", usage_.target_forwards},
                   {"queue_ms", 1e3 * *queue_seconds_}});
  }
  if (first_token_seconds_) {
    fields.push_back({"first_token_ms", 1e3 * *first_token_seconds_});
  }
  fields.push_back({"total_ms", 1e3 * Seconds(Clock::now() - arrival_)});
  lock.unlock();  // The scheduler must not wait for the log.

  LogRequest(fields);
  Metrics& metrics = Metrics::Get();
  metrics.requests.Add({{"protocol", protocol_}, {"status", status}})
      .Increment();
  metrics.open_requests.Decrement();
}

}  // namespace kdtree
