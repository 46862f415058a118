// What an operator chooses. Each field is the server flag of the same name.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>

#include "engine/text/chat_format.h"

namespace kdtree {

struct Speculation {
  enum class Kind { kOff, kChain, kTree, kAuto };
  Kind kind = Kind::kOff;
  int tree_budget = 0;  // For kTree: nodes besides the root, 1..kMaxTreeBudget.
};

enum class SlidingMask { kBidirectional, kCausal };
enum class DeviceKind { kAuto, kCuda, kCpu };
enum class LoadFormat { kAuto, kDummy };
enum class KvCacheDtype { kAuto, kFp8 };

struct EngineOptions {
  std::filesystem::path model;
  std::filesystem::path draft_model;  // Empty for none.
  // Default: what the drafter's config says, or else what is most accepted.
  std::optional<float> draft_rope_amplitude;
  std::optional<SlidingMask> draft_sliding_mask;
  bool skip_tokenizer_init = false;
  std::optional<ChatFormat> chat_format;  // Default: the checkpoint's.
  LoadFormat load_format = LoadFormat::kAuto;
  DeviceKind device = DeviceKind::kAuto;
  std::optional<Speculation> speculation;  // Default: auto with a drafter.
  std::optional<int> max_model_len;        // Default: as much as fits.
  int max_num_seqs = 128;
  int max_num_batched_tokens = 4096;  // Prompt tokens in one step.
  double gpu_memory_utilization = 0.98;
  std::optional<int64_t> kv_cache_tokens;  // Default: the memory that is left.
  KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;
  bool enable_prefix_caching = true;
  std::optional<double> kv_offloading_size;  // GiB. Default: see PlanHostPages.

  std::optional<int> tensor_parallel_size;  // Default: see ChooseRanks.
  int decode_context_parallel_size = 1;     // 1, or as many as the ranks.
  int nnodes = 1;
  bool share_gpu = false;
  bool disable_custom_all_reduce = false;
  bool disable_kernel_overlap = false;
  std::optional<std::chrono::seconds> step_timeout;  // Default: by device.
  std::chrono::seconds startup_timeout{1800};
};

}  // namespace kdtree
