#pragma once

#include "absl/status/statusor.h"
#include "client/load/workload.h"

namespace kdtree::load {

// The first `count` conversations of `options.prompt_file`, or all if it has
// fewer; the rest is not read. A .txt file has a prompt on each line. A .json
// or .jsonl file has objects, in an array or one after another, each with
// "prompt", "messages" or ShareGPT's "conversations". Errors name the line.
absl::StatusOr<Workload> ReadPromptFile(const WorkloadOptions& options,
                                        int count);

}  // namespace kdtree::load
