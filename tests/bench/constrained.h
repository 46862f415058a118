// What holding answers to a JSON Schema costs.
#pragma once

#include <filesystem>
#include <vector>

#include "kernels/backend.h"
#include "tests/bench/measure.h"

namespace kdtree {

struct ConstrainedOptions {
  std::filesystem::path tokenizer = "examples/tiny-kimi/target";
  std::vector<int> streams = {1, 8, 32};
  int budget = 7;
  int layers = 61;
};

// The host's time to compile a schema, and for the mask of each token of a
// document that fits it. The second line has limits on its strings' lengths.
Results MaskTimes(Backend& backend, const ConstrainedOptions& options);

// A step of K2.6, as one rank of eight, with all streams free and then all
// constrained. Each tree is taken to hold the next tokens of that document, so
// that every row needs a mask.
Results ConstrainedStep(Backend& backend, const ConstrainedOptions& options);

}  // namespace kdtree
