#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "kernels/cuda/queue.h"
#include "kernels/cuda/side_queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

// AllReduceAddNorm for more than kSameBitsRows rows. Such a sum is bound by the
// link, so it is of BF16, and one that may lag has a stream of its own. The
// kernels around it stay in the rank's queue, so the link can go from one sum
// straight to the next.
class LongSums {
 public:
  // Enqueues the sum over the ranks. `sums` may be `mine`.
  using Link =
      std::function<void(Queue&, const Bf16* mine, Bf16* sums, size_t count)>;

  LongSums(Queue& queue, Link link);

  // As the ops of these names.
  void AllReduceAddNorm(const AddNormParams& params);
  void CatchUp();

 private:
  Queue& queue_;
  Link link_;
  SideQueue beside_;
  std::optional<AddNormParams> lagging_;
};

}  // namespace kdtree::cuda
