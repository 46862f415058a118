#include "tests/bench/serving.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <chrono>
#include <latch>
#include <list>
#include <mutex>

#include "engine/schedule/scheduler.h"
#include "engine/step/group.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/grpc/server.h"
#include "tests/bench/k26.h"
#include "tests/bench/rank_step.h"

namespace kdtree {
namespace {

using Clock = std::chrono::steady_clock;

// Enough for about a second.
int StepsFor(int streams) { return std::max(256 / streams, 40); }

// How far something had come, at some time.
struct Reading {
  Clock::time_point time = Clock::now();
  double total = 0;
};

// Its growth per second, over those of `readings` that lie in a window.
double RateBetween(const std::vector<Reading>& readings,
                   Clock::time_point begin, Clock::time_point end) {
  const auto first =
      std::ranges::lower_bound(readings, begin, {}, &Reading::time);
  const auto last =
      std::ranges::upper_bound(readings, end, {}, &Reading::time) - 1;
  if (first >= last) return 0;
  return (last->total - first->total) /
         std::chrono::duration<double>(last->time - first->time).count();
}

// Adds up the device's time. It skips prompts, whose pages hold random KV.
class MeteredRunner final : public StepRunner {
 public:
  explicit MeteredRunner(std::unique_ptr<Rank> rank)
      : group_(std::make_shared<Peers>(Shard{}), /*backend=*/nullptr,
               std::move(rank), std::chrono::minutes(1)) {}

  void Launch(const StepPlan& plan) override {
    StepPlan decode = plan;
    decode.chunks.clear();
    decode.chunk_tokens.clear();
    group_.Launch(decode);
  }

  absl::StatusOr<StepResult> Collect() override {
    ASSIGN_OR_RETURN(StepResult result, group_.Collect());
    const std::lock_guard lock(mutex_);
    busy_.push_back({.total = busy_.back().total + step_seconds()});
    return result;
  }

  double step_seconds() const override { return group_.step_seconds(); }
  std::span<const DraftRecord> drafts() const override { return {}; }

  double BusyShare(Clock::time_point begin, Clock::time_point end) {
    const std::lock_guard lock(mutex_);
    return RateBetween(busy_, begin, end);
  }

 private:
  RankGroup group_;
  std::mutex mutex_;
  std::vector<Reading> busy_ = {Reading{}};  // Seconds, after each step.
};

// Notes when the tokens of one stream arrive.
class Reader : public grpc::ClientReadReactor<v1::GenerateResponse> {
 public:
  Reader(v1::Inference::Stub& stub, v1::GenerateRequest request,
         std::latch& done)
      : request_(std::move(request)), done_(done) {
    stub.async()->Stream(&context_, &request_, this);
    StartRead(&delta_);
    StartCall();
  }

  void OnReadDone(bool ok) override {
    if (!ok) return;
    tokens.push_back({.total = tokens.back().total + delta_.token_ids_size()});
    StartRead(&delta_);
  }

  void OnDone(const grpc::Status& outcome) override {
    status = outcome;
    done_.count_down();
  }

  std::vector<Reading> tokens = {Reading{}};
  grpc::Status status;

 private:
  grpc::ClientContext context_;
  v1::GenerateRequest request_;
  v1::GenerateResponse delta_;
  std::latch& done_;
};

v1::GenerateRequest RandomRequest(int context, int tokens,
                                  std::mt19937& random) {
  v1::GenerateRequest request;
  for (int i = 0; i <= context; ++i)
    request.mutable_prompt_ids()->add_ids(RandomToken(random));
  request.mutable_sampling()->set_seed(random());
  request.set_max_tokens(tokens);
  request.set_ignore_eos(true);
  return request;
}

// Only the time in which every stream is under way counts.
absl::StatusOr<Figures> Measure(v1::Inference::Stub& stub,
                                MeteredRunner& runner, int streams, int context,
                                double bare_seconds, std::mt19937& random) {
  std::latch done(streams);
  std::list<Reader> readers;
  while (std::ssize(readers) < streams) {
    readers.emplace_back(
        stub, RandomRequest(context, kWarmUpSteps + StepsFor(streams), random),
        done);
  }
  done.wait();

  auto begin = Clock::time_point::min();
  auto end = Clock::time_point::max();
  for (const Reader& reader : readers) {
    if (!reader.status.ok())
      return absl::InternalError(reader.status.error_message());
    begin = std::max(begin, reader.tokens[1].time);
    end = std::min(end, reader.tokens.back().time);
  }
  double rate = 0;
  for (const Reader& reader : readers)
    rate += RateBetween(reader.tokens, begin, end);
  return Figures{{"streams", streams},
                 {"bare_tok_s", streams / bare_seconds},
                 {"streamed_tok_s", rate},
                 {"idle_percent", 100 * (1 - runner.BusyShare(begin, end))}};
}

}  // namespace

Results Serving(Backend& backend, const ServingOptions& options) {
  ASSIGN_OR_RETURN(Tokenizer tokenizer, Tokenizer::Load(options.tokenizer));
  const int slots = std::ranges::max(options.streams);
  const int length =
      RoundUp(options.context + 1 + kWarmUpSteps + StepsFor(1), kPageTokens);
  const StepLimits limits = {.slots = slots,
                             .tree_rows = slots,
                             .chunk_tokens = 1,
                             .pages_per_slot = length / kPageTokens};
  ASSIGN_OR_RETURN(auto rank,
                   LoadRank(backend, MakeSpec(options.layers, limits)));
  std::mt19937 random(1);
  std::vector<double> bare_seconds;
  for (const int streams : options.streams) {
    ASSIGN_OR_RETURN(
        bare_seconds.emplace_back(),
        TimeSteps(*rank, RandomStep(streams, options.context, 0, random),
                  StepsFor(streams)));
  }

  Scheduler::Config config = {
      .info = {.vocab_size = SliceTokens(),
               .max_model_len = length,
               .max_num_seqs = slots,
               .kv_cache_tokens = int64_t{slots} * length},
      .limits = limits,
      .tokenizer = std::move(tokenizer),
      .prices = {1e-9, 1e-9, 1e-12, 1e-12}};
  config.limits.chunk_tokens = slots * length;
  auto owned = std::make_unique<MeteredRunner>(std::move(rank));
  MeteredRunner& runner = *owned;
  Scheduler engine(std::move(config), std::move(owned));
  ASSIGN_OR_RETURN(const auto server, GrpcServer::Listen({.port = 0}));
  server->Serve(engine, "kimi");

  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  v1::Inference::Stub stub(grpc::CreateCustomChannel(
      server->address(), grpc::InsecureChannelCredentials(), arguments));
  std::vector<Figures> results;
  for (size_t i = 0; i < bare_seconds.size(); ++i) {
    ASSIGN_OR_RETURN(results.emplace_back(),
                     Measure(stub, runner, options.streams[i], options.context,
                             bare_seconds[i], random));
  }
  return results;
}

}  // namespace kdtree
