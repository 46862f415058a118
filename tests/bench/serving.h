#pragma once

#include <filesystem>
#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct ServingOptions {
  std::vector<int> streams = {1, 128};
  int context = 1024;
  int layers = 61;
  std::filesystem::path tokenizer = "examples/tiny-kimi/target";
};

// Streams plain answers from the real scheduler and gRPC server to a client in
// this process, over loopback, and compares that with the same rank's bare
// step. The device is idle from the end of one step's download to the start of
// the next one's upload.
Results Serving(Backend& backend, const ServingOptions& options);

}  // namespace kdtree
