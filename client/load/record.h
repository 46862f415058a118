// A Run as JSON.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

// All that a replay needs, with prompts and answers.
std::string RecordJson(const Run& run);

// The figures alone.
std::string FiguresJson(Run run);

// Refuses a file that cannot be replayed.
absl::StatusOr<Run> ReadRecord(const std::filesystem::path& path);

}  // namespace kdtree::load
