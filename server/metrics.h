// What /metrics reports. Like the log, there is one set for the process.
// docs/operating.md lists them.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>
#include <vector>

#include "engine/engine.h"

namespace kdtree {

// Thread-safe.
class Metrics {
  prometheus::Registry registry_;  // First, as it owns all that follows.

 public:
  static Metrics& Get();

  void CountStep(const StepReport& step);

  // In Prometheus's text format. `engine` is null while it loads.
  std::string Render(bool ready, const Engine* engine,
                     const std::string& model_name) const;

  prometheus::Family<prometheus::Counter>& requests;  // By protocol and status.
  prometheus::Family<prometheus::Counter>& answers;   // By finished_reason.
  prometheus::Gauge& open_requests;
  prometheus::Counter& prompt_tokens;
  prometheus::Counter& generation_tokens;
  prometheus::Counter& cache_queries;
  prometheus::Counter& cache_hits;
  prometheus::Histogram& queue_time;
  prometheus::Histogram& time_to_first_token;
  prometheus::Histogram& time_between_passes;
  prometheus::Histogram& time_per_token;
  prometheus::Histogram& answer_time;

 private:
  Metrics();

  prometheus::Histogram& decode_step_time_;
  prometheus::Histogram& prefill_step_time_;
  prometheus::Histogram& tree_rows_;
  prometheus::Counter& drafts_;
  prometheus::Counter& draft_tokens_;
  prometheus::Counter& accepted_tokens_;
  std::vector<prometheus::Counter*> accepted_by_depth_;
};

}  // namespace kdtree
