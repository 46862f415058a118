// Kimi K2.6 and its drafter, as one rank of eight holds them.
#pragma once

#include "engine/checkpoint/config.h"
#include "engine/model/shard.h"

namespace kdtree {

inline constexpr Shard kRankOfEight = {.rank = 0, .ranks = 8};

inline RopeConfig K26Rope() {
  return {.rope_theta = 50000,
          .yarn = YarnConfig{.factor = 64,
                             .original_max_position_embeddings = 4096,
                             .mscale_all_dim = 1}};
}

inline TargetConfig K26Target() {
  return {.hidden_size = 7168,
          .num_hidden_layers = 61,
          .num_attention_heads = 64,
          .q_lora_rank = 1536,
          .intermediate_size = 18432,
          .moe_intermediate_size = 2048,
          .n_routed_experts = 384,
          .n_shared_experts = 1,
          .num_experts_per_tok = 8,
          .first_k_dense_replace = 1,
          .vocab_size = 163840,
          .max_position_embeddings = 262144,
          .rms_norm_eps = 1e-5F,
          .routed_scaling_factor = 2.827F,
          .norm_topk_prob = true,
          .rope = K26Rope(),
          .quantization = Quantization(Format::kInt4)};
}

// Only tokens in this rank's slice of the vocabulary have an embedding.
inline int SliceTokens() {
  return kRankOfEight.Of(K26Target().vocab_size).count;
}

inline DraftConfig K26Drafter() {
  return {.num_hidden_layers = 6,
          .intermediate_size = 18432,
          .num_attention_heads = 64,
          .num_key_value_heads = 8,
          .rms_norm_eps = 1e-5F,
          .rope = K26Rope(),
          .mask_token_id = 163838,
          .target_layer_ids = {1, 12, 24, 35, 47, 58}};
}

}  // namespace kdtree
