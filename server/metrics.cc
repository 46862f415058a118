#include "server/metrics.h"

#include <prometheus/text_serializer.h>

#include <ctime>
#include <utility>

#include "absl/status/status.h"
#include "engine/schedule/pages.h"
#include "kernels/batch.h"

namespace kdtree {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;
using prometheus::MetricFamily;
using prometheus::MetricType;
using prometheus::Registry;
using Bounds = Histogram::BucketBoundaries;

const std::time_t kStartTime = std::time(nullptr);

Bounds StepSeconds() {
  return {0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05,
          0.075, 0.1,   0.15,  0.25,  0.5,    1,    2.5,   10,   60};
}

Bounds RequestSeconds() {
  return {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
          2.5,   5,    10,    20,   40,  80,   240, 960};
}

Bounds Rows() { return {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}; }

Family<Counter>& AddCounters(Registry& registry, const char* name,
                             const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

Counter& AddCounter(Registry& registry, const char* name, const char* help) {
  return AddCounters(registry, name, help).Add({});
}

Histogram& AddHistogram(Registry& registry, const char* name, const char* help,
                        const Bounds& bounds) {
  auto builder = prometheus::BuildHistogram().Name(name).Help(help);
  return builder.Register(registry).Add({}, bounds);
}

// A value that is read at each scrape.
MetricFamily Reading(const char* name, const char* help, double value,
                     std::vector<prometheus::ClientMetric::Label> labels = {}) {
  const bool counts = std::string_view(name).ends_with("_total");
  return {
      .name = name,
      .help = help,
      .type = counts ? MetricType::Counter : MetricType::Gauge,
      .metric = {
          {.label = std::move(labels), .counter = {value}, .gauge = {value}}}};
}

std::vector<MetricFamily> ReadEngine(const Engine& engine) {
  const EngineLoad load = engine.load();
  const ModelInfo& info = engine.info();
  const double free_share = static_cast<double>(load.free_kv_tokens) /
                            static_cast<double>(info.kv_cache_tokens);
  return {Reading("vllm:num_requests_waiting",
                  "Answers that wait for a slot or for KV pages.",
                  load.waiting_requests),
          Reading("vllm:num_requests_running", "Answers that hold a slot.",
                  load.running_requests),
          Reading("vllm:kv_cache_usage_perc",
                  "Share of the KV pages that answers hold, from 0 to 1.",
                  1 - free_share),
          Reading("vllm:num_preemptions_total",
                  "Times that an answer gave up its pages and waited again.",
                  static_cast<double>(load.preemptions)),
          Reading("vllm:cache_config_info", "The size of the KV cache.", 1,
                  {{"block_size", std::to_string(kPageTokens)},
                   {"num_gpu_blocks",
                    std::to_string(info.kv_cache_tokens / kPageTokens)}}),
          Reading("kdtree_info", "What is serving.", 1,
                  {{"version", KDTREE_VERSION},
                   {"device", info.device},
                   {"ranks", std::to_string(info.ranks)}})};
}

}  // namespace

Metrics& Metrics::Get() {
  static auto* const metrics = new Metrics;  // Threads may outlast main.
  return *metrics;
}

Metrics::Metrics()
    : requests(AddCounters(registry_, "kdtree_requests_total",
                           "Requests that have ended, refusals included.")),
      answers(AddCounters(registry_, "vllm:request_success_total",
                          "Answers that were generated to their end.")),
      open_requests(prometheus::BuildGauge()
                        .Name("kdtree_open_requests")
                        .Help("Requests that have arrived and not ended.")
                        .Register(registry_)
                        .Add({})),
      prompt_tokens(AddCounter(registry_, "vllm:prompt_tokens_total",
                               "Tokens of prompts that have been read.")),
      generation_tokens(AddCounter(registry_, "vllm:generation_tokens_total",
                                   "Tokens generated.")),
      cache_queries(AddCounter(registry_, "vllm:prefix_cache_queries_total",
                               "Prompt tokens sought in the prefix cache.")),
      cache_hits(AddCounter(registry_, "vllm:prefix_cache_hits_total",
                            "Prompt tokens found in the prefix cache.")),
      queue_time(AddHistogram(registry_, "vllm:request_queue_time_seconds",
                              "From arrival to getting a slot.",
                              RequestSeconds())),
      time_to_first_token(
          AddHistogram(registry_, "vllm:time_to_first_token_seconds",
                       "From arrival to the first token.", RequestSeconds())),
      time_between_passes(AddHistogram(
          registry_, "vllm:inter_token_latency_seconds",
          "Between an answer's passes, each of one or more tokens.",
          StepSeconds())),
      time_per_token(
          AddHistogram(registry_, "vllm:request_time_per_output_token_seconds",
                       "An answer's mean time for each token after the first.",
                       StepSeconds())),
      answer_time(AddHistogram(registry_, "vllm:e2e_request_latency_seconds",
                               "From arrival to the last token.",
                               RequestSeconds())),
      decode_step_time_(AddHistogram(registry_, "kdtree_decode_step_seconds",
                                     "Device time of a step with no prompt.",
                                     StepSeconds())),
      prefill_step_time_(AddHistogram(
          registry_, "kdtree_prefill_step_seconds",
          "Device time of a step that reads prompts.", StepSeconds())),
      tree_rows_(AddHistogram(registry_, "kdtree_step_tree_rows",
                              "Rows that a step verifies, roots included.",
                              Rows())),
      drafts_(AddCounter(registry_, "vllm:spec_decode_num_drafts_total",
                         "Trees that were drafted and verified.")),
      draft_tokens_(AddCounter(registry_,
                               "vllm:spec_decode_num_draft_tokens_total",
                               "Rows given to drafted tokens.")),
      accepted_tokens_(AddCounter(registry_,
                                  "vllm:spec_decode_num_accepted_tokens_total",
                                  "Drafted tokens that were accepted.")) {
  Family<Counter>& by_depth = AddCounters(
      registry_, "vllm:spec_decode_num_accepted_tokens_per_pos_total",
      "Drafted tokens that were accepted, by depth from 0.");
  for (int depth = 0; depth < kMaxTreeDepth; ++depth) {
    accepted_by_depth_.push_back(
        &by_depth.Add({{"position", std::to_string(depth)}}));
  }
  // A series that began with its first event would hide that from rate().
  for (const auto reason :
       {FinishReason::kStop, FinishReason::kLength, FinishReason::kToolCalls}) {
    answers.Add({{"finished_reason", FinishReasonName(reason)}});
  }
  using enum absl::StatusCode;
  for (const char* protocol : {"grpc", "http"}) {
    for (const auto code :
         {kOk, kCancelled, kInvalidArgument, kDeadlineExceeded,
          kPermissionDenied, kResourceExhausted, kInternal, kUnavailable,
          kUnauthenticated}) {
      requests.Add(
          {{"protocol", protocol}, {"status", absl::StatusCodeToString(code)}});
    }
  }
}

void Metrics::CountStep(const StepReport& step) {
  (step.prompt_tokens > 0 ? prefill_step_time_ : decode_step_time_)
      .Observe(step.seconds);
  if (step.streams == 0) return;
  tree_rows_.Observe(step.streams + step.draft_rows);
  drafts_.Increment(step.drafts);
  draft_tokens_.Increment(step.draft_rows);
  for (size_t depth = 0; depth < step.accepted.size(); ++depth) {
    accepted_tokens_.Increment(step.accepted[depth]);
    accepted_by_depth_[depth]->Increment(step.accepted[depth]);
  }
}

std::string Metrics::Render(bool ready, const Engine* engine,
                            const std::string& model_name) const {
  std::vector<MetricFamily> families;
  if (engine != nullptr) {
    families = ReadEngine(*engine);
    for (MetricFamily& family : registry_.Collect()) {
      families.push_back(std::move(family));
    }
  }
  for (MetricFamily& family : families) {
    for (prometheus::ClientMetric& series : family.metric) {
      series.label.push_back({"model_name", model_name});
    }
  }
  families.push_back(
      Reading("kdtree_ready", "Whether requests are being taken.", ready));
  families.push_back(Reading("process_start_time_seconds",
                             "When the daemon started, in Unix time.",
                             static_cast<double>(kStartTime)));
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace kdtree
