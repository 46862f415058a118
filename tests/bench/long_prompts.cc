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

// Times one request's answer.
class Timer final : public Listener {
 public:
  struct Times {
    int deltas = 0;
    double first_token = 0;
    double longest_wait = 0;  // After the first token.
    int cached_tokens = 0;
  };

  void OnAdmission(const Usage& usage) override {
    const std::lock_guard lock(mutex_);
    admitted_ = true;
    times_.cached_tokens = usage.cached_tokens;
    changed_.notify_one();
  }

  void OnDelta(Delta delta) override {
    const std::lock_guard lock(mutex_);
    double& longest =
        times_.deltas++ == 0 ? times_.first_token : times_.longest_wait;
    longest = std::max(longest, stopwatch_.Lap());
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
    const auto reached = [&] { return admitted_ && times_.deltas >= deltas; };
    changed_.wait(lock, [&] { return reached() || !end_.ok(); });
    if (!reached()) return end_;
    return times_;
  }

  RequestId id = 0;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Stopwatch stopwatch_;
  bool admitted_ = false;
  Times times_;
  absl::Status end_;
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

  // Asks for one token. The longest wait is that of `streams` other requests.
  absl::StatusOr<Timer::Times> Ask(Tokens prompt, int streams = 0) {
    std::vector<std::shared_ptr<Timer>> others(streams);
    for (auto& other : others)
      other = Submit(Extend({}, kStreamPrompt), kStreamTokens);
    for (const auto& other : others) RETURN_IF_ERROR(other->Await(4).status());
    ASSIGN_OR_RETURN(Timer::Times times,
                     Submit(std::move(prompt), 1)->Await(1));
    for (const auto& other : others) {
      ASSIGN_OR_RETURN(const Timer::Times so_far, other->Await(0));
      ASSIGN_OR_RETURN(const Timer::Times all, other->Await(so_far.deltas + 1));
      times.longest_wait = std::max(times.longest_wait, all.longest_wait);
    }
    for (const auto& other : others)
      engine_->Cancel(other->id, absl::CancelledError());
    return times;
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
      const Timer::Times times,
      client.Ask(client.Extend({}, options.tokens), options.streams));
  return std::vector<Figures>{
      {{"tokens", options.tokens},
       {"first_token_s", times.first_token},
       {"longest_wait_ms", times.longest_wait * 1e3},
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
                    /*host_tokens=*/room + 16384));
  const Tokens past = client.Extend({}, options.tokens);
  const auto turn = [&](int streams = 0) {
    return client.Ask(client.Extend(past, options.turn), streams);
  };
  ASSIGN_OR_RETURN(const Timer::Times cold, turn());
  ASSIGN_OR_RETURN(const Timer::Times cached, turn());
  RETURN_IF_ERROR(client.Evict());
  ASSIGN_OR_RETURN(const Timer::Times from_host, turn(/*streams=*/1));
  return std::vector<Figures>{
      {{"cold_ms", cold.first_token * 1e3},
       {"cached_ms", cached.first_token * 1e3},
       {"from_host_ms", from_host.first_token * 1e3},
       {"longest_wait_ms", from_host.longest_wait * 1e3},
       {"found_tokens",
        std::min(cached.cached_tokens, from_host.cached_tokens)}}};
}

}  // namespace kdtree
