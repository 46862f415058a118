#include "client/load/summary.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "client/terminal.h"

namespace kdtree::load {
namespace {

constexpr size_t kExcerptBytes = 40;

Distribution Distribute(const std::vector<double>& sorted) {
  Distribution distribution;
  distribution.set_mean(std::reduce(sorted.begin(), sorted.end()) /
                        sorted.size());
  distribution.set_p50(Quantile(sorted, 0.5));
  distribution.set_p90(Quantile(sorted, 0.9));
  distribution.set_p99(Quantile(sorted, 0.99));
  distribution.set_max(sorted.back());
  return distribution;
}

void AddTimes(const Times& times, Summary& summary) {
  const auto add = [&](const std::vector<double>& sorted,
                       Distribution* (Summary::*field)()) {
    if (!sorted.empty()) *(summary.*field)() = Distribute(sorted);
  };
  add(times.first_token, &Summary::mutable_first_token_ms);
  add(times.inter_token, &Summary::mutable_inter_token_ms);
  add(times.chunk_gap, &Summary::mutable_chunk_gap_ms);
  add(times.request, &Summary::mutable_request_ms);
}

std::string Excerpt(const std::string& answer, size_t from) {
  return Printable(absl::Utf8SafeCEscape(answer.substr(from, kExcerptBytes)));
}

}  // namespace

bool Precedes(const Sample& a, const Sample& b) {
  return std::pair(a.conversation(), a.turn()) <
         std::pair(b.conversation(), b.turn());
}

const Sample* FindAnswer(const Samples& samples, const Sample& like) {
  const auto found =
      std::lower_bound(samples.begin(), samples.end(), like, Precedes);
  if (found == samples.end() || Precedes(like, *found)) return nullptr;
  return found->error().empty() ? &*found : nullptr;
}

Times TimesOf(const Samples& samples) {
  Times times;
  for (const Sample& sample : samples) {
    if (!sample.error().empty()) continue;
    times.request.push_back(sample.end_ms());
    const auto& chunks = sample.chunks_ms();
    if (chunks.empty()) continue;
    times.first_token.push_back(chunks[0]);
    for (int i = 1; i < chunks.size(); ++i) {
      times.chunk_gap.push_back(chunks[i] - chunks[i - 1]);
    }
    // A chunk may hold any number of tokens, so they are counted from usage.
    const int tokens = sample.usage().completion_tokens();
    if (chunks.size() > 1 && tokens > 1) {
      times.inter_token.push_back((*chunks.rbegin() - chunks[0]) /
                                  (tokens - 1.0));
    }
  }
  for (std::vector<double>* list : {&times.first_token, &times.inter_token,
                                    &times.chunk_gap, &times.request}) {
    std::ranges::sort(*list);
  }
  return times;
}

double Quantile(const std::vector<double>& sorted, double share) {
  const double place = share * (sorted.size() - 1);
  const size_t below = static_cast<size_t>(place);
  const size_t above = std::min(below + 1, sorted.size() - 1);
  return sorted[below] + (place - below) * (sorted[above] - sorted[below]);
}

Summary Summarize(const Samples& samples) {
  Summary summary;
  double seconds = 0, prompt = 0, output = 0, cached = 0, passes = 0,
         chunks = 0;
  for (const Sample& sample : samples) {
    seconds = std::max(seconds, sample.arrival_s() + sample.end_ms() / 1000.0);
    if (!sample.error().empty()) {
      ++(*summary.mutable_errors())[sample.error()];
      summary.set_failed(summary.failed() + 1);
      continue;
    }
    prompt += sample.usage().prompt_tokens();
    output += sample.usage().completion_tokens();
    cached += sample.usage().cached_tokens();
    passes += sample.usage().target_forwards();
    chunks += sample.chunks_ms_size();
  }
  const int succeeded = samples.size() - summary.failed();
  summary.set_succeeded(succeeded);
  summary.set_seconds(seconds);
  if (succeeded == 0) return summary;

  summary.set_requests_per_s(succeeded / seconds);
  summary.set_prompt_tokens_per_s(prompt / seconds);
  summary.set_output_tokens_per_s(output / seconds);
  summary.set_mean_prompt_tokens(prompt / succeeded);
  summary.set_mean_output_tokens(output / succeeded);
  if (cached > 0 && prompt > 0) summary.set_cached_share(cached / prompt);
  if (passes > 0) summary.set_tokens_per_pass(output / passes);
  if (chunks > 0) summary.set_tokens_per_chunk(output / chunks);
  AddTimes(TimesOf(samples), summary);
  return summary;
}

Agreement Compare(const Samples& saved, const Samples& samples) {
  Agreement agreement;
  double common_shares = 0;
  for (const Sample& sample : samples) {
    const Sample* other = FindAnswer(saved, sample);
    if (other == nullptr || !sample.error().empty()) continue;
    agreement.set_compared(agreement.compared() + 1);
    if (sample.usage().prompt_tokens() != other->usage().prompt_tokens()) {
      agreement.set_other_prompt_length(agreement.other_prompt_length() + 1);
    }
    const std::string ours = sample.reasoning() + sample.text();
    const std::string theirs = other->reasoning() + other->text();
    if (ours == theirs) {
      agreement.set_identical(agreement.identical() + 1);
      common_shares += 1;
      continue;
    }
    const size_t common =
        std::ranges::mismatch(ours, theirs).in1 - ours.begin();
    common_shares += 1.0 * common / std::max(ours.size(), theirs.size());
    if (agreement.first_difference().empty()) {
      agreement.set_first_difference(absl::StrFormat(
          "conversation %d, turn %d, from byte %d: \"%s\" was \"%s\"",
          sample.conversation(), sample.turn(), common, Excerpt(ours, common),
          Excerpt(theirs, common)));
    }
  }
  if (agreement.compared() > 0) {
    agreement.set_common_prefix_share(common_shares / agreement.compared());
  }
  return agreement;
}

}  // namespace kdtree::load
