// A step's plan and its outcome as they cross the bus: each in a single copy.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/step/plan.h"
#include "kernels/batch.h"

namespace kdtree {

// What a plan says of the whole step.
struct PlanHeader {
  int32_t stream_count = 0;
  Pruning pruning;
  DraftVariant variant;
};

// The header and the streams are at the same place in every plan, as graphs
// require.
struct PackedPlan {
  // The most `bytes` that a plan within `limits` can have.
  static size_t MaxBytes(const StepLimits& limits);

  // Where the arrays of `plan` lie if it starts at `memory`.
  static PackedPlan At(std::byte* memory, const StepPlan& plan);

  // REQUIRES: this came from At(host memory, plan).
  void Write(const StepPlan& plan) const;

  PlanHeader* header = nullptr;
  Stream* streams = nullptr;
  PageGrant* grants = nullptr;
  CursorReset* resets = nullptr;
  Chunk* chunks = nullptr;
  int32_t* chunk_tokens = nullptr;
  size_t bytes = 0;
};

struct PackedResult {
  static size_t MaxBytes(int slots) { return At(nullptr, slots).bytes; }

  // For the graph or the step that has room for `capacity` streams.
  static PackedResult At(std::byte* memory, int capacity);

  // How many of its bytes a step fills.
  size_t UsedBytes(int streams, bool drafted) const;

  Acceptance* acceptances = nullptr;  // By stream.
  Choice* emitted = nullptr;          // [capacity, kBlockSize].
  DraftRecord* drafts = nullptr;      // By stream.
  size_t bytes = 0;
};

}  // namespace kdtree
