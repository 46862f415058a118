// How the blocks of the decode kernel for experts share out its work.
//
// A group is up to 8 or 16 visits to one expert. Each group has some
// tasks of up and some of down. All of up's are numbered before all of down's,
// and a block takes its tasks in rising order, so none waits for a later one.
#pragma once

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/moe.h"

namespace kdtree::cuda {

struct alignas(4) Group {
  uint16_t expert;
  uint8_t first_visit;
  uint8_t last_visit;  // Of the expert, not of the group.
};
static_assert(kSameBitsRows <= 256);

// The groups in the order of their experts, so that an expert's second one
// finds the weights in L2.
template <int kVisits>
class GroupList {
 public:
  // The whole block calls this, and thread e has the `visits` to expert e.
  // Returns the number of groups.
  __device__ __forceinline__ int Fill(int visits) {
    const int warp = threadIdx.x / kWarpSize;
    int place = 0;
    int in_warp = 0;
    for (int first = 0;
         const uint32_t lanes = __ballot_sync(kAllLanes, first < visits);
         first += kVisits) {
      place += __popc(lanes & ((1U << Lane()) - 1));
      in_warp += __popc(lanes);
    }
    if (Lane() == 0) by_warp_[warp] = in_warp;
    __syncthreads();
    const int of_warp = Lane() < kWarps ? by_warp_[Lane()] : 0;
    place += __reduce_add_sync(kAllLanes, Lane() < warp ? of_warp : 0);
    const int count = __reduce_add_sync(kAllLanes, of_warp);
#pragma unroll 1
    for (int first = 0; first < visits; first += kVisits) {
      groups_[place++] = {static_cast<uint16_t>(threadIdx.x),
                          static_cast<uint8_t>(first),
                          static_cast<uint8_t>(visits - 1)};
    }
    __syncthreads();
    return count;
  }

  __device__ __forceinline__ Group operator[](int i) const {
    return groups_[i];
  }

 private:
  static constexpr int kWarps = kMaxExperts / kWarpSize;

  Group
      groups_[MaxExpertGroups(kSameBitsRows * kMaxTopK, kMaxExperts, kVisits)];
  int16_t by_warp_[kWarps];
};

// The tasks of one half that each group has.
class Parts {
 public:
  Parts() = default;
  explicit Parts(int count)
      : count_(count), inverse_(1.0F / static_cast<float>(count)) {}

  // Exact for fewer than 2^20 tasks.
  __device__ __forceinline__ int GroupOf(int task) const {
    return static_cast<int>((static_cast<float>(task) + 0.5F) * inverse_);
  }
  __device__ __forceinline__ int count() const { return count_; }

 private:
  int count_ = 0;
  float inverse_ = 0;
};

template <int kGroupVisits>
struct Task {
  static constexpr int kVisits = kGroupVisits;
  static_assert(kVisits <= kVisitsAtOnce);

  Visit visits[kVisits];
  int number;  // Past the last, the block is done and no other field is set.
  int visit_count;
  int16_t expert;
  int16_t group;
  int first_strip;
  Barrier announced;  // The fields above are set.
  Barrier cleared;    // Its inputs exist, too.
  Barrier summed;     // Every warp has left its part of the strip's sums.
};

// A place in a ring of kSize things with barriers, and the parity of its round.
template <int kSize>
struct RingPlace {
  int index = 0;
  int parity = 0;

  __device__ __forceinline__ void Advance() {
    if (++index == kSize) index = 0, parity ^= 1;
  }
};

// Leaves the counters at zero for the next layer, once no block needs them. A
// whole warp calls this.
__device__ __forceinline__ void ResetIfLast(RouteCounters& counters) {
  int finished = 0;
  if (Lane() == 0) finished = atomicAdd(&counters.finished_blocks, 1) + 1;
  if (__shfl_sync(kAllLanes, finished, 0) != gridDim.x) return;
  for (int i = Lane(); i < kMaxExperts; i += kWarpSize) counters.visits[i] = 0;
  counters.tickets = 0;
  counters.finished_blocks = 0;
}

}  // namespace kdtree::cuda
