#pragma once

#include "engine/checkpoint/config.h"

namespace kdtree {

// Moonlight-16B-A3B, in BF16.
inline TargetConfig MoonlightTarget() {
  return {.hidden_size = 2048,
          .num_hidden_layers = 27,
          .num_attention_heads = 16,
          .intermediate_size = 11264,
          .moe_intermediate_size = 1408,
          .n_routed_experts = 64,
          .n_shared_experts = 2,
          .num_experts_per_tok = 6,
          .first_k_dense_replace = 1,
          .vocab_size = 163840,
          .max_position_embeddings = 8192,
          .rms_norm_eps = 1e-5F,
          .routed_scaling_factor = 2.446F,
          .norm_topk_prob = true,
          .rope = {.rope_theta = 50000}};
}

}  // namespace kdtree
