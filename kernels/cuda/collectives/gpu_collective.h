#pragma once

#include <cstddef>

#include "absl/status/status.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

inline constexpr int kMaxWidth = 8192;  // Of AddNormParams.

// How a GPU reaches the other ranks. Every rank makes the same calls in the
// same order, and they are enqueued like its ops.
class GpuCollective {
 public:
  virtual ~GpuCollective() = default;

  virtual int ranks() const = 0;

  // Every rank gets the same bits.
  virtual void AllReduceAddNorm(const AddNormParams& params) = 0;

  // As Ops::CatchUp.
  virtual void CatchUp() {}

  // About how long the links take over a sum of so many rows of Kimi's width,
  // and the same on every rank. Zero if sums cannot lag.
  virtual double LagSeconds(int /*rows*/) const { return 0; }

  // Lays every rank's `mine` end to end in `all`, by rank. Both addresses and
  // `bytes` are multiples of 16.
  virtual void AllGather(const void* mine, void* all, size_t bytes) = 0;

  // Sends rank r the r-th `bytes` of `sent`, and lays what the ranks send this
  // one end to end in `received`. Aligned as for AllGather.
  virtual void AllToAll(const void* sent, void* received, size_t bytes) = 0;

  // The first failure of the work that has run so far. Does not block.
  virtual absl::Status Health() = 0;

  // After a failure, releases work that would wait for a peer without end.
  virtual void Abort() {}
};

}  // namespace kdtree::cuda
