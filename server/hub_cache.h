// Finds models in the cache that Hugging Face's tools download into.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace kdtree {

// Other tools fetch single files, so a snapshot may well have no weights.
enum class Needed { kConfig, kWeights };

// `model` itself if it is a folder. Otherwise it must be a name like
// "moonshotai/Kimi-K2.6", and the result is the cached snapshot of its main
// branch. Never downloads: the error for an absent model gives the command.
absl::StatusOr<std::filesystem::path> FindModelFolder(const std::string& model,
                                                      Needed needed);

}  // namespace kdtree
