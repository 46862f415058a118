#include "tests/bench/long_prompts.h"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <random>

#include "engine/schedule/scheduler.h"
#include "engine/start/sizing.h"
#include "tests/bench/k26.h"
#include "tests/bench/rank_step.h"

namespace kdtree {
namespace {

using Tokens = std::vector<int32_t>;

constexpr double kMiB = 1 << 20;
constexpr double kCardBytes = 97'252 * kMiB;
constexpr int kStreamPrompt = 512;
constexpr int kStreamTokens = 4096;
constexpr int kSteps = 8;  // That are watched before and after a request.

// Times one request's answer.
class Timer final : public Listener {
 public:
  struct Times {
    std::vector<double> waits;  // For each delta, since the one before.
    int cached_tokens = 0;

    int deltas() const { return static_cast<int>(waits.size()); }
  };

  void OnAdmission(const Usage& usage) override {
    const std::lock_guard lock(mutex_);
    admitted_ = true;
    times_.cached_tokens = usage.cached_tokens;
    changed_.notify_one();
  }

  void OnDelta(Delta delta) override {
    const std::lock_guard lock(mutex_);
    times_.waits.push_back(stopwatch_.Lap());
    if (delta.finish) end_ = absl::OutOfRangeError("a stream ended too soon");
    changed_.notify_one();
  }

  void OnError(absl::Status error) override {
    const std::lock_guard lock(mutex_);
    end_ = std::move(error);
    changed_.notify_one();
  }

  // Waits for admission, and for so many deltas.
  absl::StatusOr<Times> Await(int deltas) {
    std::unique_lock lock(mutex_);
    const auto reached = [&] { return admitted_ && times_.deltas() >= deltas; };
    changed_.wait(lock, [&] { return reached() || !end_.ok(); });
    if (!reached()) return end_;
    return times_;
  }

  RequestId id = 0;
  int seen = 0;  // Of its waits, by the client.

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Stopwatch stopwatch_;
  bool admitted_ = false;
  Times times_;
  absl::Status end_;
};

// A request's time to its first token, and the longest that other streams wait
// for one of theirs.
struct Outcome {
  double first_token = 0;
  int cached_tokens = 0;
  double before = 0;
  double meanwhile = 0;
  double after = 0;  // While the prompt's last pages are saved.
};

class Client {
 public:
  // The host's tier holds `host_tokens`.
  static absl::StatusOr<Client> Start(Backend& backend, int layers,
                                      EngineOptions options, int host_tokens) {
    const Speculation chain = {Speculation::Kind::kChain};
    options.draft_model = "random";
    options.speculation = chain;
    options.gpu_memory_utilization *=
        std::min(1.0, kCardBytes / static_cast<double>(backend.memory().total));
    ASSIGN_OR_RETURN(RankSpec spec, ChooseSpec(options, K26Target(),
                                               K26Drafter(), kRankOfEight));
    spec = MakeSpec(layers, spec.limits);
    ASSIGN_OR_RETURN(const MemoryPlan plan,
                     FitToDevice(options, backend, spec));
    spec.limits.pages_per_slot = PagesFor(plan.max_model_len);
    ASSIGN_OR_RETURN(auto rank, Rank::Load(backend, spec, {}, plan.pages));
    RETURN_IF_ERROR(rank->AddHostTier(PagesFor(host_tokens)));
    Scheduler::Config config = {
        .info = {.vocab_size = spec.target.vocab_size,
                 .max_model_len = plan.max_model_len,
                 .max_num_seqs = spec.limits.slots,
                 .kv_cache_tokens = int64_t{plan.pages} * kPageTokens,
                 .speculation = chain},
        .limits = spec.limits,
        .cache = {.share_prefixes = true, .host_pages = PagesFor(host_tokens)},
        .prices = PrefillCost::Guess(spec.target, kRankOfEight.ranks,
                                     /*on_gpu=*/true)};
    return Client(
        std::make_unique<Scheduler>(std::move(config), std::move(rank)), plan);
  }

  const MemoryPlan& plan() const { return plan_; }

  Tokens Extend(Tokens tokens, int count) {
    std::generate_n(std::back_inserter(tokens), count,
                    [this] { return RandomToken(random_); });
    return tokens;
  }

  // Asks for one token, beside `streams` other requests.
  absl::StatusOr<Outcome> Ask(Tokens prompt, int streams = 0) {
    std::vector<std::shared_ptr<Timer>> others(streams);
    for (auto& other : others)
      other = Submit(Extend({}, kStreamPrompt), kStreamTokens);
    for (const auto& other : others) RETURN_IF_ERROR(other->Await(1).status());
    RETURN_IF_ERROR(LongestWait(others, kSteps).status());

    Outcome outcome;
    ASSIGN_OR_RETURN(outcome.before, LongestWait(others, kSteps));
    ASSIGN_OR_RETURN(const Timer::Times times,
                     Submit(std::move(prompt), 1)->Await(1));
    outcome.first_token = times.waits[0];
    outcome.cached_tokens = times.cached_tokens;
    ASSIGN_OR_RETURN(outcome.meanwhile, LongestWait(others, 0));
    ASSIGN_OR_RETURN(outcome.after, LongestWait(others, kSteps));
    for (const auto& other : others)
      engine_->Cancel(other->id, absl::CancelledError());
    return outcome;
  }

  // A request is given pages for its whole prompt at once, so one that fills
  // the GPU's cache need not be computed.
  absl::Status Evict() {
    const auto timer = Submit(Extend({}, plan_.max_model_len - 1), 1);
    RETURN_IF_ERROR(timer->Await(0).status());
    engine_->Cancel(timer->id, absl::CancelledError());
    // This one is answered after that one's last step.
    return Ask(Extend({}, 1)).status();
  }

 private:
  Client(std::unique_ptr<Engine> engine, const MemoryPlan& plan)
      : engine_(std::move(engine)), plan_(plan) {}

  // Among the waits that no call has yet looked at, and so many more. A step's
  // tokens go to the oldest requests first.
  static absl::StatusOr<double> LongestWait(
      const std::vector<std::shared_ptr<Timer>>& streams, int more) {
    double longest = 0;
    for (const auto& stream : streams) {
      ASSIGN_OR_RETURN(const Timer::Times times,
                       stream->Await(stream->seen + more));
      for (; stream->seen < times.deltas(); ++stream->seen)
        longest = std::max(longest, times.waits[stream->seen]);
    }
    return longest;
  }

  std::shared_ptr<Timer> Submit(Tokens prompt, int max_tokens) {
    auto timer = std::make_shared<Timer>();
    timer->id = engine_->Submit({.prompt = std::move(prompt),
                                 .sampling = {.seed = random_()},
                                 .max_tokens = max_tokens},
                                timer);
    return timer;
  }

  std::unique_ptr<Engine> engine_;
  MemoryPlan plan_;
  std::mt19937 random_{1};
};

}  // namespace

Results LongPrompt(Backend& backend, const LongPromptOptions& options) {
  const size_t free = backend.memory().free;
  ASSIGN_OR_RETURN(Client client,
                   Client::Start(backend, options.layers, {}, options.tokens));
  const MemoryPlan& plan = client.plan();
  if (options.tokens >= plan.max_model_len)
    return absl::ResourceExhaustedError("the prompt does not fit");
  ASSIGN_OR_RETURN(
      const Outcome outcome,
      client.Ask(client.Extend({}, options.tokens), options.streams));
  return std::vector<Figures>{
      {{"tokens", options.tokens},
       {"first_token_s", outcome.first_token},
       {"longest_wait_ms", outcome.meanwhile * 1e3},
       {"planned_mib",
        static_cast<double>(plan.memory.Total(plan.pages)) / kMiB},
       {"taken_mib",
        static_cast<double>(free - backend.memory().free) / kMiB}}};
}

Results Conversation(Backend& backend, const ConversationOptions& options) {
  // The GPU holds little more than the conversation, so it is soon evicted.
  const int room =
      options.tokens + options.turn + kStreamPrompt + kStreamTokens;
  ASSIGN_OR_RETURN(
      Client client,
      Client::Start(backend, options.layers,
                    {.max_model_len = room,
                     .kv_cache_tokens = RoundUp(room, kPageTokens)},
                    /*host_tokens=*/room + 65536));
  const Tokens past = client.Extend({}, options.tokens);
  std::vector<Figures> results;
  const auto ask = [&](int turn) -> absl::Status {
    ASSIGN_OR_RETURN(const Outcome outcome,
                     client.Ask(client.Extend(past, turn), /*streams=*/1));
    results.push_back({{"turn", turn},
                       {"found_tokens", outcome.cached_tokens},
                       {"first_token_ms", outcome.first_token * 1e3},
                       {"wait_before_ms", outcome.before * 1e3},
                       {"meanwhile_ms", outcome.meanwhile * 1e3},
                       {"after_ms", outcome.after * 1e3}});
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(ask(options.turn));
  RETURN_IF_ERROR(ask(options.turn));
  for (const int turn : {options.turn, 1}) {
    RETURN_IF_ERROR(client.Evict());
    RETURN_IF_ERROR(ask(turn));
  }
  return results;
}

}  // namespace kdtree
