// The memory that ops use between their launches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_dealt.h"
#include "kernels/cuda/moe.h"
#include "kernels/cuda/prompt.h"
#include "kernels/cuda/queue.h"
#include "kernels/limits.h"

namespace kdtree::cuda {

struct Workspace {
  static constexpr size_t kBlasBytes =
      32 << 20;  // What cuBLAS asks for on Hopper and later.

  Workspace() = default;

  // Lays the arrays out in `memory`, or with none only counts `bytes`. The
  // first `zeroed_bytes` must be cleared once.
  Workspace(const OpLimits& limits, const Gpu& gpu, int ranks,
            std::byte* memory);

  size_t bytes = 0;
  size_t zeroed_bytes = 0;

  AttentionPlan attention;  // It lasts from one op to another.
  // Any op may use these, so they overlap nothing.
  std::byte* blas = nullptr;
  Bf16* blas_weights = nullptr;

  // The rest lasts for one op, so the ops' arrays overlap.
  float* mla_down = nullptr;
  Bf16* query_latents = nullptr;
  float* query_squares = nullptr;
  Bf16* queries = nullptr;

  Partials partials;
  DealtScratch dealt;  // But its rows and ranges last.
  PromptScratch prompt;

  float* blas_sums = nullptr;
  Bf16* mlp_activations = nullptr;
  float* router_logits = nullptr;
  ExpertGroups groups;  // But its counters last.
  Bf16* expert_activations = nullptr;

  std::byte* sampling = nullptr;
  std::byte* drafting = nullptr;
};

}  // namespace kdtree::cuda
