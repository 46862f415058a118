// What a load test sends, and when.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kdtree/v1/load.pb.h"

namespace kdtree::load {

inline constexpr int kMaxConversations = 1'000'000;
// Each has a thread. An arrival past this waits, and its time counts.
inline constexpr int kMaxOpenConversations = 4096;

struct WorkloadOptions {
  std::string prompt_file;  // Empty for synthetic prompts.
  bool chat = false;        // Send plain prompts as a user's messages.
  int turns = 1;            // For synthetic prompts and ShareGPT.
  int max_tokens = 256;
  float temperature = 0;
  bool ignore_eos = false;

  // Synthetic prompts. Conversations take turns over `prefixes` shared starts.
  int prompt_tokens = 512;
  int prefix_tokens = 0;
  int prefixes = 1;

  // A level for each of `rates`, or if there are none, of `concurrencies`.
  std::vector<int> concurrencies = {1};
  std::vector<double> rates;
  int conversations = 0;  // In each level. 0 suits the number to the level.
  uint64_t seed = 0;
};

// A run with its workload and each level's load, and no results. The same
// options give the same plan.
absl::StatusOr<Run> PlanRun(const WorkloadOptions& options);

v1::ChatMessage Message(const std::string& role, const std::string& content);

}  // namespace kdtree::load
