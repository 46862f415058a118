// Chooses each row's experts, and groups the rows by expert.
//
// The routed experts cannot start before this ends, so a whole block works on
// one row, and each thread has little to do.

#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/moe.h"

namespace kdtree::cuda {
namespace {

// Expert e belongs to set e % kMaxTopK, and a lane has so many of one set.
constexpr int kSetShare = kMaxExperts / kMaxTopK / kWarpSize;

// A sort key above, and the complement of the expert below: larger is better.
using Bid = uint64_t;

struct Ranking {
  uint32_t best_keys[kMaxTopK];  // By set.
  Route routes[kMaxTopK];        // With plain scores for weights.
  Bid bids[kMaxExperts];         // Usually about twenty.
  float scores[kMaxExperts];     // By bid.
  uint32_t keys[kMaxExperts];    // By expert, for scoring groups.
  uint32_t bid_count;
};

template <int kWarps>
class Router {
 public:
  __device__ __forceinline__ Router(const RouteJob& job, int row)
      : job_(job), row_(row) {
    const MoeWeights& w = job.moe.weights;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int expert = min(ExpertOf(i), w.routed.experts - 1);
      biases_[i] = w.bias[expert];
      logits_[i] = Pinned(job.logits + int64_t{row} * w.router.rows + expert);
    }
    if (threadIdx.x == 0) ranking_.bid_count = 0;
  }

  __device__ __forceinline__ void Run() {
    const bool is_padding = job_.moe.batch.rows[row_].is_padding();
    AwaitPreviousKernel();
    if (const int top_k = job_.moe.weights.top_k; threadIdx.x < top_k)
      job_.groups.finished_strips[row_ * top_k + lane_] = 0;
    if (is_padding) return Pad();
    PlaceBids();
    __syncthreads();
    RankBids();
    __syncthreads();
    if (warp_ == 0) Enlist();
  }

 private:
  static constexpr int kWarpSets = kMaxTopK / kWarps;
  static constexpr int kShare = kWarpSets * kSetShare;

  __device__ __forceinline__ int SetOf(int i) const {
    return warp_ * kWarpSets + i / kSetShare;
  }
  __device__ __forceinline__ int ExpertOf(int i) const {
    return (i % kSetShare * kWarpSize + lane_) * kMaxTopK + SetOf(i);
  }

  // No expert will write a padding row's terms, so they are cleared here.
  __device__ __forceinline__ void Pad() const {
    const MoeWeights& w = job_.moe.weights;
    Bf16* terms = AsBf16(job_.moe.terms) +
                  int64_t{row_} * (w.top_k + 1) * w.routed.hidden;
#pragma unroll 1
    for (int i = threadIdx.x * 8; i < w.top_k * w.routed.hidden;
         i += kWarps * kWarpSize * 8) {
      Store(terms + i, uint4{});
    }
    if (threadIdx.x < w.top_k) job_.moe.routes[row_ * w.top_k + lane_] = {};
  }

  // Clears the keys of the experts outside the best groups. In every warp, lane
  // g scores group g, from a place of its own to avoid bank conflicts.
  __device__ __forceinline__ void KeepBestGroups(uint32_t (&keys)[kShare]) {
    const MoeWeights& w = job_.moe.weights;
    const int size = w.routed.experts / w.groups;
#pragma unroll
    for (int i = 0; i < kShare; ++i) ranking_.keys[ExpertOf(i)] = keys[i];
    __syncthreads();
    const uint32_t* group = ranking_.keys + min(lane_, w.groups - 1) * size;
    uint32_t best = 0;
    uint32_t second = 0;
#pragma unroll 4
    for (int i = 0, at = lane_ % size; i < size; ++i) {
      second = max(second, min(best, group[at]));
      best = max(best, group[at]);
      at = at + 1 < size ? at + 1 : 0;
    }
    const uint32_t score = SortKey(FromSortKey(best) + FromSortKey(second));
    int better = 0;
#pragma unroll 1
    for (int other = 0; other < w.groups; ++other) {
      const uint32_t theirs = __shfl_sync(kAllLanes, score, other);
      better += theirs > score || (theirs == score && other < lane_);
    }
    const uint32_t kept = __ballot_sync(kAllLanes, better < w.top_groups);
#pragma unroll
    for (int i = 0; i < kShare; ++i)
      keys[i] *= kept >> min(ExpertOf(i) / size, kWarpSize - 1) & 1;
  }

  // Every set has an expert that reaches the least of the sets' best keys. So
  // none below that can be chosen, and few are above it.
  __device__ __forceinline__ void PlaceBids() {
    float scores[kShare];
    uint32_t keys[kShare];  // 0 for an expert that does not exist.
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      scores[i] = __fdividef(1, 1 + __expf(-*logits_[i]));
      keys[i] = max(SortKey(scores[i] + biases_[i]), 1U) *
                (ExpertOf(i) < job_.moe.weights.routed.experts);
    }
    if (job_.moe.weights.groups > 1) KeepBestGroups(keys);
#pragma unroll
    for (int i = 0; i < kShare; i += kSetShare) {
      static_assert(kSetShare == 2);
      ranking_.best_keys[SetOf(i)] =
          __reduce_max_sync(kAllLanes, max(keys[i], keys[i + 1]));
    }
    __syncthreads();
    const uint32_t floor = max(
        __reduce_min_sync(kAllLanes, ranking_.best_keys[lane_ % kMaxTopK]), 1U);
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      if (keys[i] < floor) continue;
      const uint32_t place = atomicInc(&ranking_.bid_count, UINT32_MAX);
      ranking_.bids[place] =
          Bid{keys[i]} << 32 | static_cast<uint32_t>(~ExpertOf(i));
      ranking_.scores[place] = scores[i];
    }
  }

  // A lane counts the bids that beat its own, with some others that have the
  // same one.
  __device__ __forceinline__ void RankBids() {
    const auto count = static_cast<int>(ranking_.bid_count);
#pragma unroll 1
    for (int first = 0; first < count; first += kWarpSize) {
      const int i =
          min(first + static_cast<int>(threadIdx.x) / kWarps, count - 1);
      const Bid mine = ranking_.bids[i];
      int better = 0;
#pragma unroll 1
      for (int j = lane_ % kWarps; j < count; j += kWarpSize) {
#pragma unroll
        for (int k = 0; k < kWarpSize; k += kWarps)
          better += (ranking_.bids[j + k] > mine) & (j + k < count);
      }
#pragma unroll
      for (int distance = 1; distance < kWarps; distance *= 2)
        better += __shfl_xor_sync(kAllLanes, better, distance);
      if (better < kMaxTopK)
        ranking_.routes[better] = {~static_cast<int>(mine), ranking_.scores[i]};
    }
  }

  // A lane enters one route among its expert's visits.
  __device__ __forceinline__ void Enlist() const {
    const MoeWeights& w = job_.moe.weights;
    const ExpertGroups& groups = job_.groups;
    if (lane_ >= w.top_k) return;
    Route route = ranking_.routes[lane_];
    const int place = atomicAdd(&groups.counters->visits[route.expert], 1);
    float total = 1e-20F;
#pragma unroll
    for (int i = 0; i < kMaxTopK; ++i)
      total += i < w.top_k ? ranking_.routes[i].weight : 0;
    route.weight *= w.normalize ? __fdividef(w.scale, total) : w.scale;
    job_.moe.routes[row_ * w.top_k + lane_] = route;
    groups.VisitsOf(route.expert)[place] = {
        .row = row_,
        .term = row_ * (w.top_k + 1) + lane_,
        .weight = route.weight};
  }

  const RouteJob& job_;
  const int row_;
  const int lane_ = Lane();
  const int warp_ = threadIdx.x / kWarpSize;
  Ranking& ranking_ = *PinnedSharedMemory<Ranking>();
  float biases_[kShare];
  const float* logits_[kShare];
};

constexpr int kRouteAloneWarps = 4;

__global__ void __launch_bounds__(kRouteAloneWarps* kWarpSize)
    RouteKernel(const __grid_constant__ RouteJob job) {
  Router<kRouteAloneWarps>(job, blockIdx.x).Run();
}

// The first `route_groups` values of blockIdx.y route, and the rest multiply.
template <typename Linear>
__global__ void __maxnreg__(Linear::kRegisters)
    RouteBesideKernel(const __grid_constant__ RouteJob route, int route_groups,
                      const __grid_constant__ LinearJob job,
                      const __grid_constant__ LinearTiling tiling) {
  if (blockIdx.y >= route_groups)
    return Linear::Run(job, tiling, blockIdx.y - route_groups);
  const int row =
      (blockIdx.z * route_groups + blockIdx.y) * gridDim.x + blockIdx.x;
  if (row < route.moe.batch.size) Router<Linear::kWarps>(route, row).Run();
}

}  // namespace

void RouteBeside(Queue& queue, const Blas& blas, const RouteJob& route,
                 const LinearJob& beside) {
  const int rows = route.moe.batch.size;
  if (rows > kSameBitsRows || beside.first.weight.format != Format::kBf16) {
    Linear(queue, blas, beside);
    queue.Launch(RouteKernel,
                 {.blocks = dim3(rows),
                  .threads = kRouteAloneWarps * kWarpSize,
                  .shared_bytes = sizeof(Ranking)},
                 route);
    return;
  }
  WithLinearKernel<Bf16Lines>(
      beside, queue.gpu(),
      [&]<typename Linear>(Linear, const LinearTiling& tiling) {
        Grid grid = tiling.grid;
        const int route_groups =
            CeilDiv<int>(rows, grid.blocks.x * grid.blocks.z);
        grid.blocks.y += route_groups;
        grid.shared_bytes = std::max(grid.shared_bytes, sizeof(Ranking));
        queue.Launch(RouteBesideKernel<Linear>, grid, route, route_groups,
                     beside, tiling);
      });
}

}  // namespace kdtree::cuda
