// The mixture of experts, in three launches: the router beside the shared
// expert's first half, routing beside its second half, and the routed experts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/linear.h"
#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

// One row's visit to one expert.
struct alignas(16) Visit {
  int32_t row = 0;
  int32_t term = 0;  // Index into MoeParams::terms, in rows.
  float weight = 0;
  int32_t unused = 0;  // Padding would be stored byte by byte.
};

inline constexpr int kMaxTopK = 8;
inline constexpr int kMaxExperts = 512;

// Zero before routing. Whatever uses the groups leaves them so again.
struct RouteCounters {
  int32_t visits[kMaxExperts];
  int32_t tickets;
  int32_t finished_blocks;
};

// Some of an expert's visits, which a prompt multiplies together.
struct alignas(16) PrefillGroup {
  int32_t expert = 0;
  int32_t first_visit = 0;
  int32_t visits = 0;           // 0 past the last group.
  int32_t finished_blocks = 0;  // Of the first half.
};

// An expert's visits may be copied so many at a time, whether or not they
// exist.
inline constexpr int kVisitsAtOnce = 16;

// The batch, regrouped so that an expert's weights serve several rows at once.
// The order of an expert's visits is arbitrary.
struct ExpertGroups {
  RouteCounters* counters = nullptr;
  int32_t* finished_strips = nullptr;  // By group. Routing clears them.
  Visit* visits = nullptr;             // [experts, expert_capacity].
  int expert_capacity = 0;             // The rows, rounded up to kVisitsAtOnce.
  PrefillGroup* listed = nullptr;      // Used within PrefillExperts.

  KDTREE_PORTABLE Visit* VisitsOf(int expert) const {
    return visits + expert * expert_capacity;
  }
};

// The most groups of up to `size` that `visits` can need.
constexpr int MaxExpertGroups(int visits, int experts, int size) {
  return visits <= experts ? visits : experts + (visits - experts) / size;
}

struct RouteJob {
  const float* logits = nullptr;  // [batch.size, moe.weights.router.rows].
  MoeParams moe;
  ExpertGroups groups;
};

// Routes and groups the batch, and computes `beside`: in the same launch, if
// that is BF16 and has up to kSameBitsRows rows.
void RouteBeside(Queue& queue, const Blas& blas, const RouteJob& route,
                 const LinearJob& beside);

// The routed experts, for up to kSameBitsRows rows and for more. `activations`
// is [terms, width], and is used within the call.
void DecodeExperts(Queue& queue, const MoeParams& moe,
                   const ExpertGroups& groups, Bf16* activations);
void PrefillExperts(Queue& queue, const MoeParams& moe,
                    const ExpertGroups& groups, Bf16* activations);

}  // namespace kdtree::cuda
