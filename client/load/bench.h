// `kdtree bench`, the load test.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "client/load/endpoint.h"
#include "client/load/workload.h"

namespace kdtree::load {

// An empty name means no such file.
struct BenchOptions {
  EndpointOptions endpoint;
  WorkloadOptions workload;
  std::string compare_file;  // Replayed in place of `workload`.
  std::string save_file;
  std::string json_file;
  std::string html_file;
};

// Prints the report to standard output. The files are written after each level,
// so an interrupted sweep keeps what it finished. Fails if any request did.
absl::Status RunBench(const BenchOptions& options);

}  // namespace kdtree::load
