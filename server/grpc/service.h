// The methods of kdtree.v1.Inference.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <string>

#include "server/access.h"
#include "server/request/intake.h"

namespace kdtree {

class InferenceService final : public grpc::Service {
 public:
  // What its calls share.
  struct Shared {
    const ApiKeys api_keys;
    const std::chrono::milliseconds client_timeout;
    std::atomic<int> open_calls = 0;
    Intake intake;
  };

  InferenceService(ApiKeys api_keys, std::chrono::milliseconds client_timeout);

  Intake& intake() { return shared_.intake; }
  int open_calls() const { return shared_.open_calls; }

 private:
  // Has a `Kind` of call, made with `argument`, serve `method`.
  template <typename Kind, typename Argument>
  void Add(const char* method, Argument argument);

  Shared shared_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
};

}  // namespace kdtree
