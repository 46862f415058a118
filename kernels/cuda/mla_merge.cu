// Merges each row's partial results, and takes the latent to a value. A cluster
// has one head of up to 16 rows, and each of its blocks a quarter of the
// latent.
//
// The order of the sum is that of mla.h. A row's warps share its first level,
// and one of them does the three above.

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kBlocks = 4;
constexpr int kBlockDims = kLatentDim / kBlocks;
constexpr int kFeatureTiles = kHeadDim / 16;
constexpr int kBlockTiles = kFeatureTiles / kBlocks;
// A warp multiplies one tile of features by a slice of the block's dimensions.
constexpr int kSlices = kWarps / kFeatureTiles;
constexpr int kSliceDims = kBlockDims / kSlices;
constexpr int kRowGroups = kWarps / 8;

struct MergeJob {
  MlaAttendParams p;
  const PartialRange* ranges = nullptr;
  Partials partials;
  int row_warp_bits = 0;  // The logarithm of the warps that a row has.

  int clusters() const {
    return CeilDiv(p.batch.size, kWarps >> row_warp_bits);
  }
};

// Some partial results of a row, added up. A lane has four dimensions.
struct Merged {
  float4 latent = {};
  float sum = 0;

  __device__ void operator+=(const Merged& other) {
    latent = latent + other.latent;
    sum += other.sum;
  }
};

struct MergeShared {
  float4 first_latents[kFanIn * kWarps][kWarpSize];
  float first_sums[kFanIn * kWarps];
  Bf16 latents[kWarps][kBlockDims + 32];  // Padded against bank conflicts.
  float4 terms[kRowGroups][kBlockTiles][kBlocks * kSlices][kWarpSize];
  Barrier terms_landed;
};

// One warp's part in merging a row. The constructor reads no partial result.
class RowMerger {
 public:
  __device__ __forceinline__ RowMerger(const MergeJob& job, PartialRange range)
      : heads_(job.p.heads),
        count_(range.count),
        warps_(1 << job.row_warp_bits),
        turn_(WarpIndex() & (warps_ - 1)),
        first_slot_((WarpIndex() - turn_) * kFanIn),
        states_(
            Pinned(job.partials.states + range.first * heads_ + blockIdx.y)),
        latents_(
            Pinned(job.partials.latents +
                   int64_t{range.first * heads_ + blockIdx.y} * kLatentDim +
                   blockIdx.x * kBlockDims + lane_ * 4)) {}

  __device__ bool is_first() const { return turn_ == 0; }

  // All of the block's warps call this. Only a row's first gets the result.
  __device__ __forceinline__ Merged Merge(MergeShared& shared) const {
    const int nodes = CeilDiv(count_, kFanIn);
    Four four = LoadFour(turn_);
    const float exponent = LargestExponent();
    Merged total;
    Merged recent;
    for (int done = 0;; done += kFanIn * warps_) {
      const int in_round = min(nodes - done, kFanIn * warps_);
#pragma unroll 1
      for (int i = turn_; i < in_round; i += warps_) {
        const Merged node = Add(four, done + i, exponent);
        if (const int next = done + i + warps_; next < nodes)
          four = LoadFour(next);
        shared.first_latents[first_slot_ + i][lane_] = node.latent;
        shared.first_sums[first_slot_ + i] = node.sum;
      }
      const bool more = __syncthreads_or(done + in_round < nodes);
#pragma unroll 1
      for (int i = 0; is_first() && i < in_round; i += kFanIn) {
        recent += AddNodes(shared, i, in_round);
        if ((done + i + kFanIn) % (kFanIn * kFanIn) > 0) continue;
        total += recent;
        recent = {};
      }
      if (!more) break;
      __syncthreads();
    }
    total += recent;
    return total;
  }

  __device__ __forceinline__ float LargestExponent() const {
    float largest =
        fmaxf(states_[At(lane_)].max, states_[At(kWarpSize + lane_)].max);
    if (count_ > 2 * kWarpSize) {
#pragma unroll
      for (int first = 2 * kWarpSize; first < kMostRowPartials;
           first += kWarpSize)
        largest = fmaxf(largest, states_[At(first + lane_)].max);
    }
    return WarpMax(largest);
  }

 private:
  struct Four {
    float4 latents[kFanIn];
    SoftmaxState state;  // Of one of them, by lane.
  };

  // Past the end, the last partial result is repeated.
  __device__ int At(int nth) const {
    return max(min(nth, count_ - 1), 0) * heads_;
  }

  __device__ __forceinline__ Four LoadFour(int node) const {
    Four four = {.state = states_[At(node * kFanIn + lane_ % kFanIn)]};
#pragma unroll
    for (int i = 0; i < kFanIn; ++i) {
      four.latents[i] =
          Load<float4>(latents_ + int64_t{At(node * kFanIn + i)} * kLatentDim);
    }
    return four;
  }

  __device__ __forceinline__ Merged Add(const Four& four, int node,
                                        float exponent) const {
    const float factor = node * kFanIn + lane_ % kFanIn < count_
                             ? QuickExp2(four.state.max - exponent)
                             : 0;
    Merged merged;
#pragma unroll
    for (int i = 0; i < kFanIn; ++i) {
      merged += {four.latents[i] * __shfl_sync(kAllLanes, factor, i),
                 __shfl_sync(kAllLanes, four.state.sum * factor, i)};
    }
    return merged;
  }

  __device__ __forceinline__ Merged AddNodes(const MergeShared& shared,
                                             int first, int end) const {
    Merged nodes[kFanIn];
#pragma unroll
    for (int i = 0; i < kFanIn; ++i) {
      const int slot = first_slot_ + first + i;
      nodes[i] = {shared.first_latents[slot][lane_], shared.first_sums[slot]};
    }
#pragma unroll
    for (int i = 1; i < kFanIn; ++i) {
      if (first + i < end) nodes[0] += nodes[i];
    }
    return nodes[0];
  }

  const int lane_ = threadIdx.x % kWarpSize;
  const int heads_;
  const int count_;
  const int warps_;
  const int turn_;
  const int first_slot_;
  const SoftmaxState* const states_;
  const float* const latents_;
};

__device__ __forceinline__ void StoreLatent(const Merged& merged,
                                            KvFormat format, Bf16* latent) {
  const float4 mean =
      merged.latent * (merged.sum > 0 ? __fdividef(1, merged.sum) : 0);
  const unsigned first = threadIdx.x % kWarpSize * 4;
  Bf16* to = latent + PartialDim(format, first);
  to[PartialDim(format, 0)] = Narrow(mean.x);
  to[PartialDim(format, 1)] = Narrow(mean.y);
  to[PartialDim(format, 2)] = Narrow(mean.z);
  to[PartialDim(format, 3)] = Narrow(mean.w);
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    MergeKernel(const __grid_constant__ MergeJob job) {
  StartNextKernel();
  const MlaAttendParams& p = job.p;
  MergeShared& shared = *PinnedSharedMemory<MergeShared>();
  const int lane = threadIdx.x % kWarpSize;
  const int warp = WarpIndex();
  const int first_row = blockIdx.z * (kWarps >> job.row_warp_bits);
  const int rows = min(kWarps >> job.row_warp_bits, p.batch.size - first_row);
  const int groups = CeilDiv(rows, 8);
  const int row = warp >> job.row_warp_bits;
  const PartialRange range =
      row < rows ? job.ranges[first_row + row] : PartialRange{};
  const int tile = warp / kSlices;
  const int dim = warp % kSlices * kSliceDims + lane % 4 * 8;
  uint4 weights[2][kSliceDims / 32];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int feature = blockIdx.y * kHeadDim + tile * 16 + lane / 4 * 2 + i;
#pragma unroll
    for (int k = 0; k < kSliceDims / 32; ++k) {
      weights[i][k] = LoadWeights(p.value_up.data + feature * kLatentDim +
                                  blockIdx.x * kBlockDims + dim + k * 32);
    }
  }
  if (threadIdx.x == 0) {
    shared.terms_landed.Init(1);
    shared.terms_landed.ArriveExpecting(groups * sizeof(shared.terms[0]));
  }
  PublishSharedToCluster();
  const RowMerger merger(job, range);
  AwaitPreviousKernel();

  const Merged merged = merger.Merge(shared);
  if (merger.is_first())
    StoreLatent(merged, p.cache.format, shared.latents[row]);
  __syncthreads();
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    const Bf16* latent = shared.latents[min(group * 8 + lane / 4, rows - 1)];
    float4 term = {};
#pragma unroll
    for (int k = 0; k < kSliceDims / 32; ++k) {
      MmaAcross(term, weights[0][k], weights[1][k],
                Load<uint4>(latent + dim + k * 32));
    }
    shared.terms_landed.Send(
        tile / kBlockTiles,
        &shared.terms[group][tile % kBlockTiles]
                     [blockIdx.x * kSlices + warp % kSlices][lane],
        term);
  }

  if (warp >= groups * kBlockTiles) return;
  const int out_row = warp / kBlockTiles * 8 + lane % 4 * 2;
  const int out_tile = blockIdx.x * kBlockTiles + warp % kBlockTiles;
  Bf16* out = Pinned(AsBf16(p.out) +
                     ((first_row + out_row) * p.heads + blockIdx.y) * kHeadDim +
                     out_tile * 16 + lane / 4 * 2);
  shared.terms_landed.Await(0);
  float4 total = {};
#pragma unroll
  for (const auto& term : shared.terms[warp / kBlockTiles][warp % kBlockTiles])
    total = total + term[lane];
  if (out_row < rows) Store(out, PackPair(total.x, total.z));
  if (out_row + 1 < rows)
    Store(out + p.heads * kHeadDim, PackPair(total.y, total.w));
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    FoldKernel(const __grid_constant__ MergeJob job, FoldedHead* out) {
  // Its weight is zero beside any other, and finite beside its like.
  constexpr SoftmaxState kEmpty = {.max = -0x1p30F, .sum = 0};
  AwaitPreviousKernel();
  const MlaAttendParams& p = job.p;
  const int row = (blockIdx.z * kWarps + WarpIndex()) >> job.row_warp_bits;
  const PartialRange range =
      row < p.batch.size ? job.ranges[row] : PartialRange{};
  const RowMerger merger(job, range);
  const Merged merged = merger.Merge(*SharedMemory<MergeShared>());
  if (!merger.is_first() || row >= p.batch.size) return;

  const int ranks = p.cache.share.ranks;
  const int place = row % ranks * (p.batch.size / ranks) + row / ranks;
  FoldedHead& head = out[place * p.heads + blockIdx.y];
  const int dim = blockIdx.x * kBlockDims + threadIdx.x % kWarpSize * 4;
  Store(head.latent + dim, PackFour(merged.latent));
  const SoftmaxState state = {merger.LargestExponent(), merged.sum};
  if (dim == 0) head.state = range.count > 0 ? state : kEmpty;
}

MergeJob MakeJob(const Gpu& gpu, const MlaAttendParams& params,
                 const AttentionPlan& plan, const Partials& partials) {
  MergeJob job = {params, plan.ranges, partials,
                  std::countr_zero(unsigned{kWarps})};
  // Each block reads its weights anew, so rows share one rather than fill more
  // than half of the GPU. They give up their second warp only to fit at all.
  const auto room = [&] {
    return gpu.multiprocessors / (job.row_warp_bits > 1 ? 2 : 1);
  };
  while (job.row_warp_bits > 0 &&
         kBlocks * params.heads * job.clusters() > room())
    --job.row_warp_bits;
  return job;
}

Grid GridOf(const MergeJob& job, int cluster) {
  return {.blocks = dim3(kBlocks, job.p.heads, job.clusters()),
          .threads = kWarps * kWarpSize,
          .shared_bytes = sizeof(MergeShared),
          .cluster = cluster};
}

}  // namespace

void MergeSpans(Queue& queue, const MlaAttendParams& params,
                const AttentionPlan& plan, const Partials& partials) {
  const MergeJob job = MakeJob(queue.gpu(), params, plan, partials);
  queue.Launch(MergeKernel, GridOf(job, /*cluster=*/kBlocks), job);
}

void FoldSpans(Queue& queue, const MlaAttendParams& params,
               const AttentionPlan& plan, const Partials& partials,
               FoldedHead* out) {
  const MergeJob job = MakeJob(queue.gpu(), params, plan, partials);
  queue.Launch(FoldKernel, GridOf(job, /*cluster=*/1), job, out);
}

}  // namespace kdtree::cuda
