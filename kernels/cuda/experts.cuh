// What the two kernels for routed experts share.
#pragma once

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/moe.h"

namespace kdtree::cuda {

struct HalfJob {
  const std::byte* panels = nullptr;  // Of this half of expert 0.
  const float2* gains = nullptr;      // By expert, if the format has any.
  int expert_panels = 0;
  int strips = 0;
  int depth = 0;  // Panels in a strip.
  ExpertGroups groups;
  const Bf16* x = nullptr;
  int x_width = 0;
  Bf16* out = nullptr;
  int out_width = 0;

  template <typename Decoder>
  __device__ __forceinline__ const Decoder::Panel* PanelsOf(int expert) const {
    return reinterpret_cast<const Decoder::Panel*>(panels) +
           int64_t{expert} * expert_panels;
  }

  // What the sums of the even and the odd features must be multiplied by.
  template <typename Decoder>
  __device__ __forceinline__ float2 GainsOf(int expert) const {
    return kHasGains<Decoder> ? gains[expert] : float2{1, 1};
  }
};

inline HalfJob JobOf(Half half, const MoeParams& moe,
                     const ExpertGroups& groups, Bf16* activations) {
  const ExpertBank& bank = moe.weights.routed;
  const ExpertShape shape = ShapeOf(bank);
  const bool up = half == Half::kUp;
  return {.panels = bank.data +
                    (up ? 0 : shape.up_panels() * PanelBytes(bank.format)),
          .gains = GainsOf(bank, half),
          .expert_panels = shape.panels(),
          .strips = up ? shape.up_strips() : shape.down_strips(),
          .depth = up ? shape.up_depth() : shape.down_depth(),
          .groups = groups,
          .x = up ? AsBf16(moe.x) : activations,
          .x_width = up ? bank.hidden : bank.width,
          .out = up ? activations : AsBf16(moe.terms),
          .out_width = up ? bank.width : bank.hidden};
}

// The line of HalfJob::x that a visit reads.
__device__ __forceinline__ int InputOf(Half half, const Visit& visit) {
  return half == Half::kUp ? visit.row : visit.term;
}

// One strip times eight visits. Lane 4g + t has the features 4g to 4g + 3 for
// the visits 2t and 2t + 1: `low` the first two features, `high` the others.
struct StripSums {
  float4 low = {};
  float4 high = {};

  __device__ __forceinline__ void Add(const GroupOperands& weights, uint4 x) {
    Mma(low, weights.low[0], x.x, x.y);
    Mma(high, weights.high[0], x.x, x.y);
    Mma(low, weights.low[1], x.z, x.w);
    Mma(high, weights.high[1], x.z, x.w);
  }
};

}  // namespace kdtree::cuda
