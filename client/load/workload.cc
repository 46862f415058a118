#include "client/load/workload.h"

#include <algorithm>
#include <iterator>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "client/load/prompt_file.h"

namespace kdtree::load {
namespace {

constexpr int kMinConversations = 16;
constexpr int kConversationsPerStream = 8;
constexpr double kSecondsPerRate = 60;
constexpr double kMaxSyntheticTokens = 200e6;

// After a space, each is one token for Kimi and for tiny-kimi.
constexpr const char* kWords[] = {
    "name",   "file",  "value",  "line",   "from",    "path",   "with",
    "data",   "text",  "type",   "object", "other",   "result", "string",
    "number", "pass",  "time",   "list",   "print",   "code",   "call",
    "error",  "item",  "while",  "class",  "source",  "base",   "read",
    "event",  "user",  "break",  "mode",   "option",  "node",   "size",
    "format", "index", "start",  "method", "current", "this",   "tool",
    "that",   "must",  "write",  "last",   "test",    "parent", "open",
    "close",  "host",  "action", "city",   "first",   "help",   "range",
    "will",   "state", "group",  "level",  "given",   "main",   "local",
    "next"};

std::string RandomWords(int count, std::mt19937_64& random) {
  std::string text;
  for (int i = 0; i < count; ++i) {
    absl::StrAppend(&text, " ", kWords[random() % std::size(kWords)]);
  }
  return text;
}

absl::StatusOr<Workload> Synthesize(const WorkloadOptions& options, int count) {
  const double each =
      options.prefix_tokens + 1.0 * options.turns * options.prompt_tokens;
  if (count * each > kMaxSyntheticTokens) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d conversations of %.0f synthetic tokens pass the limit of %.0f in "
        "all; lower --conversations",
        count, each, kMaxSyntheticTokens));
  }
  Workload workload;
  workload.set_synthetic(true);
  workload.set_source(absl::StrCat(
      "random prompts of ", options.prompt_tokens, " tokens",
      options.prefix_tokens == 0
          ? ""
          : absl::StrCat(" after a shared prefix of ", options.prefix_tokens),
      options.turns == 1 ? ""
                         : absl::StrCat(", in ", options.turns, " turns")));
  std::mt19937_64 random(options.seed);
  std::vector<std::string> prefixes(std::min(options.prefixes, count));
  for (std::string& prefix : prefixes) {
    prefix = RandomWords(options.prefix_tokens, random);
  }
  for (int i = 0; i < count; ++i) {
    Conversation& conversation = *workload.add_conversations();
    conversation.set_chat(options.chat);
    conversation.set_max_tokens(options.max_tokens);
    if (options.prefix_tokens > 0) {
      *conversation.add_history() =
          Message("system", prefixes[i % prefixes.size()]);
    }
    for (int turn = 0; turn < options.turns; ++turn) {
      conversation.add_turns(RandomWords(options.prompt_tokens, random));
    }
  }
  return workload;
}

int Conversations(const WorkloadOptions& options, double suited) {
  if (options.conversations > 0) return options.conversations;
  return static_cast<int>(
      std::clamp<double>(suited, kMinConversations, kMaxConversations));
}

Load FixedConcurrency(const WorkloadOptions& options, int concurrency) {
  Load load;
  load.set_concurrency(concurrency);
  load.set_conversations(
      Conversations(options, concurrency * kConversationsPerStream));
  return load;
}

Load PoissonArrivals(const WorkloadOptions& options, double rate) {
  Load load;
  load.set_rate(rate);
  load.set_conversations(Conversations(options, rate * kSecondsPerRate));
  std::mt19937_64 random(options.seed);
  std::exponential_distribution<double> gap(rate);
  for (double at = 0; load.arrivals_s_size() < load.conversations();
       at += gap(random)) {
    load.add_arrivals_s(at);
  }
  return load;
}

}  // namespace

absl::StatusOr<Run> PlanRun(const WorkloadOptions& options) {
  Run run;
  int most = 0;
  const auto add = [&](Load load) {
    most = std::max(most, load.conversations());
    *run.add_levels()->mutable_load() = std::move(load);
  };
  for (const double rate : options.rates) add(PoissonArrivals(options, rate));
  if (options.rates.empty()) {
    for (const int concurrency : options.concurrencies) {
      if (options.conversations > 0 && options.conversations < concurrency) {
        return absl::InvalidArgumentError(
            absl::StrCat("--conversations ", options.conversations,
                         " cannot reach --concurrency ", concurrency));
      }
      add(FixedConcurrency(options, concurrency));
    }
  }
  Workload& workload = *run.mutable_workload();
  ASSIGN_OR_RETURN(workload, options.prompt_file.empty()
                                 ? Synthesize(options, most)
                                 : ReadPromptFile(options, most));
  workload.set_temperature(options.temperature);
  // Nothing else gives a random prompt an answer of a known length.
  workload.set_ignore_eos(options.ignore_eos || workload.synthetic());
  return run;
}

v1::ChatMessage Message(const std::string& role, const std::string& content) {
  v1::ChatMessage message;
  message.set_role(role);
  message.set_content(content);
  return message;
}

}  // namespace kdtree::load
