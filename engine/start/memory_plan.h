// How a device's memory is divided, decided before any weight is read.
#pragma once

#include <cstddef>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/options.h"
#include "engine/step/rank.h"
#include "kernels/backend.h"

namespace kdtree {

struct MemoryPlan {
  int max_model_len = 0;
  int pages = 0;  // Of the pool; enough for one request of max_model_len.
  int host_pages = 0;
  RankMemory memory;
  size_t available = 0;  // Bytes that the options allow us.
};

struct MemoryFacts {
  MemoryInfo device;
  bool on_gpu = false;
  int max_position_embeddings = 0;
  // What a rank takes to serve contexts of this many pages.
  absl::FunctionRef<absl::StatusOr<RankMemory>(int pages_per_slot)> measure;
};

// Chooses the context and the pool where `options` leave them open. What does
// not fit is refused with the bytes needed and available and a flag to change.
absl::StatusOr<MemoryPlan> PlanMemory(const EngineOptions& options,
                                      const MemoryFacts& facts);

struct HostFacts {
  size_t free = 0;  // Bytes, on this machine.
  bool on_gpu = false;
  int ranks = 1;  // On all machines.
};

// How many pages the cache keeps in host memory: what --kv-offloading-size
// asks for, or by default a modest share of what is free.
absl::StatusOr<int> PlanHostPages(const EngineOptions& options,
                                  const MemoryPlan& plan,
                                  const HostFacts& host);

std::string Describe(const MemoryPlan& plan);

}  // namespace kdtree
