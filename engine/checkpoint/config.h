// What a model folder's config.json says. Fields are named as its keys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/quantization.h"
#include "kernels/sampling.h"

namespace kdtree {

struct YarnConfig {
  double factor = 1;
  int original_max_position_embeddings = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  double mscale = 1;
  double mscale_all_dim = 0;
  // If set, the amplitude of cos and sin, whatever the mscales say.
  std::optional<double> attention_factor;
};

struct RopeConfig {
  double rope_theta = 0;
  std::optional<YarnConfig> yarn;  // Unset without RoPE scaling.
};

// The network of Kimi K2, DeepSeek-V3 and Moonlight. Sizes that the kernels fix
// (the latent and the heads) are checked, and have no field.
struct TargetConfig {
  int hidden_size = 0;
  int num_hidden_layers = 0;
  int num_attention_heads = 0;
  int q_lora_rank = 0;  // 0 for a model with a single q_proj.
  int intermediate_size = 0;
  int moe_intermediate_size = 0;
  int n_routed_experts = 0;
  int n_shared_experts = 0;
  int num_experts_per_tok = 0;
  int first_k_dense_replace = 0;
  int vocab_size = 0;
  int max_position_embeddings = 0;
  float rms_norm_eps = 0;
  float routed_scaling_factor = 0;
  bool norm_topk_prob = false;
  RopeConfig rope;
  int n_group = 1;
  int topk_group = 1;
  Quantization quantization;

  // Starts every tensor name: "language_model." in the multimodal wrapper.
  std::string tensor_prefix;
  // From generation_config.json and both levels of config.json; ascending.
  std::vector<int32_t> eos_token_ids;
  // From generation_config.json alone: config.json holds library defaults.
  Sampling default_sampling;
};

// A DFlash drafter. Its hidden size and vocabulary are the target's.
struct DraftConfig {
  int num_hidden_layers = 0;
  int intermediate_size = 0;
  int num_attention_heads = 0;
  int num_key_value_heads = 0;
  float rms_norm_eps = 0;
  RopeConfig rope;
  int32_t mask_token_id = 0;
  // The target's layers whose outputs the drafter reads, in the order of `fc`.
  std::vector<int> target_layer_ids;
  std::set<int> sliding_layers;
  int sliding_window = 0;
  // Whether those layers are causal within a block. Unset if it does not say.
  std::optional<bool> causal;
};

// Both refuse what kdtree cannot compute, naming the file, key and value.
absl::StatusOr<TargetConfig> LoadTargetConfig(const std::filesystem::path& dir);
absl::StatusOr<DraftConfig> LoadDraftConfig(const std::filesystem::path& dir,
                                            const TargetConfig& target);

}  // namespace kdtree
