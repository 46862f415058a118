// Merges each row's partial results, and takes the latent to a value. A cluster
// has one head of up to 16 rows, and each of its blocks an eighth of the
// latent. Except on sm_120, a block can wait beside one of plain attention.
//
// The order of the sum is that of mla.h. Half a warp is a worker. A row's
// workers share the first level, or the first two if it has many terms, and one
// of them does those above.

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"

namespace kdtree::cuda {
namespace {

constexpr int kBlocks = 8;
constexpr int kBlockDims = kLatentDim / kBlocks;
// A warp multiplies one tile of features, which one block then adds up.
constexpr int kWarps = kHeadDim / 16;
static_assert(kWarps == kBlocks);
constexpr int kWorkerLanes = kBlockDims / 4;
constexpr int kWorkers = kWarps * kWarpSize / kWorkerLanes;
constexpr int kRowGroups = kWorkers / 8;
constexpr int kTwoLevels = kFanIn * kFanIn;

// One running total then serves for the two highest levels.
static_assert(kMostRowPartials <= (kFanIn + 1) * kFanIn * kTwoLevels);

struct MergeJob {
  MlaAttendParams p;
  const PartialRange* ranges = nullptr;
  Partials partials;
  int row_worker_bits = 0;  // The logarithm of the workers that a row has.

  int clusters() const {
    return CeilDiv(p.batch.size, kWorkers >> row_worker_bits);
  }
};

// Some partial results of a row, added up. A lane has four dimensions.
struct Merged {
  float4 latent = {};
  // Its weight is zero beside any other, and finite beside its like.
  SoftmaxState state = {.max = -0x1p30F, .sum = 0};

  __device__ __forceinline__ void operator+=(const Merged& other) {
    const float max = fmaxf(state.max, other.state.max);
    const float ours = QuickExp2(state.max - max);
    const float theirs = QuickExp2(other.state.max - max);
    latent = latent * ours + other.latent * theirs;
    state = {max, state.sum * ours + other.state.sum * theirs};
  }
};

struct MergeShared {
  float4 node_latents[kFanIn * kWorkers][kWorkerLanes];
  SoftmaxState node_states[kFanIn * kWorkers];
  Merged totals[kWarps * kWarpSize];        // Registers are short.
  Bf16 latents[kWorkers][kBlockDims + 32];  // Padded against bank conflicts.
  float4 terms[kRowGroups][kBlocks][kWarpSize];
  Barrier terms_landed;
};

// The compiler would save registers by putting some loads off until others have
// arrived.
template <typename T>
__device__ __forceinline__ T LoadInOrder(const void* from) {
  return std::bit_cast<T>(LoadRelaxed(static_cast<const uint64_t*>(from)));
}

// Adds one level or two. Lane i of a worker has the state of term i % kTerms,
// and `term(i)` is its latent. The terms from `count` on repeat an earlier one.
template <int kTerms, typename Term>
__device__ __forceinline__ Merged AddUp(SoftmaxState state, int count,
                                        bool rounds, Term term) {
  float max = state.max;
#pragma unroll
  for (int distance = 1; distance < kTerms; distance *= 2)
    max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, distance));
  const bool exists = static_cast<int>(threadIdx.x % kTerms) < count;
  const float factor = exists ? QuickExp2(state.max - max) : 0;
  float sum_of_four = 0;
#pragma unroll
  for (int i = 0; i < kFanIn; ++i)
    sum_of_four += __shfl_sync(kAllLanes, state.sum * factor, i, kFanIn);

  Merged merged = {.state = {.max = max}};
#pragma unroll
  for (int first = 0; first < kTerms; first += kFanIn) {
    float4 four = {};
#pragma unroll
    for (int i = first; i < first + kFanIn; ++i)
      four = four + term(i) * __shfl_sync(kAllLanes, factor, i, kTerms);
    if (rounds) four = UnpackFour(PackFour(four));
    merged.latent = merged.latent + four;
    merged.state.sum += __shfl_sync(kAllLanes, sum_of_four, first, kTerms);
  }
  return merged;
}

// One worker's part in merging a row. A warp's two take the same branches.
class RowMerger {
 public:
  __device__ __forceinline__ RowMerger(const MergeJob& job, PartialRange range)
      : heads_(job.p.heads),
        count_(range.count),
        most_(__reduce_max_sync(kAllLanes, count_)),
        single_spans_(range.single_spans),
        workers_(1 << job.row_worker_bits),
        turn_(threadIdx.x / kWorkerLanes & (workers_ - 1)),
        warp_turn_(2 * WarpIndex() & (workers_ - 1)),
        first_slot_((threadIdx.x / kWorkerLanes - turn_) * kFanIn),
        states_(job.partials.states + range.first * heads_ + blockIdx.y),
        latents_(
            Pinned(job.partials.latents +
                   int64_t{range.first * heads_ + blockIdx.y} * kLatentDim +
                   blockIdx.x * kBlockDims + lane_ * 4)) {}

  __device__ bool is_first() const { return turn_ == 0; }

  // All of the block's threads call this, and need not have awaited the
  // previous kernel. Only a row's first worker gets the result.
  __device__ __forceinline__ Merged Merge(MergeShared& shared) const {
    const bool is_long = most_ > kFanIn * max(workers_, 2);
    const int nodes =
        is_long ? CeilDiv(most_, kTwoLevels) : CeilDiv(most_, kFanIn);
    const int slots = workers_ < kFanIn ? kFanIn : kTwoLevels;
    Merged& total = shared.totals[threadIdx.x];
    for (int done = 0;; done += slots) {
      const int in_round = min(nodes - done, slots);
#pragma unroll 1
      for (int i = 0; i + warp_turn_ < in_round; i += workers_) {
        const int nth = i + turn_;
        const Merged node = is_long ? AddPartials<kTwoLevels>(done + nth)
                                    : AddPartials<kFanIn>(done + nth);
        shared.node_latents[first_slot_ + nth][lane_] = node.latent;
        if (lane_ == 0) shared.node_states[first_slot_ + nth] = node.state;
      }
      const bool more = __syncthreads_or(done + in_round < nodes);
      if (warp_turn_ == 0 && in_round > 0) {
        Merged sum = in_round > kFanIn ? AddNodes<kTwoLevels>(shared, in_round)
                                       : AddNodes<kFanIn>(shared, in_round);
        if (done > 0) sum += total;
        total = sum;
      }
      if (!more) return count_ > 0 ? total : Merged{};
      __syncthreads();
    }
  }

 private:
  template <int kTerms>
  __device__ __forceinline__ Merged AddPartials(int node) const {
    const int first = node * kTerms;
    const unsigned last = max(count_ - 1, 0);
    const SoftmaxState* state =
        Pinned(states_ + min(first + lane_ % kTerms, last) * heads_);
    const unsigned stride = heads_ * kLatentDim;
    const unsigned end = Pinned(last * stride);
    unsigned offset = Pinned(min(first * stride, end));
    AwaitEarlierKernels();
    uint2 terms[kTerms];
#pragma unroll
    for (uint2& term : terms) {
      term = LoadInOrder<uint2>(latents_ + offset);
      offset = min(offset + stride, end);
    }
    return AddUp<kTerms>(LoadInOrder<SoftmaxState>(state), count_ - first,
                         single_spans_,
                         [&](int i) { return UnpackFour(terms[i]); });
  }

  template <int kTerms>
  __device__ __forceinline__ Merged AddNodes(const MergeShared& shared,
                                             int count) const {
    const auto slot = [&](int i) { return first_slot_ + min(i, count - 1); };
    return AddUp<kTerms>(shared.node_states[slot(lane_ % kTerms)], count,
                         /*rounds=*/false, [&](int i) {
                           return shared.node_latents[slot(i)][lane_];
                         });
  }

  const unsigned lane_ = threadIdx.x % kWorkerLanes;
  const int heads_;
  const int count_;
  const int most_;  // The larger count in the warp.
  const bool single_spans_;
  const int workers_;
  const int turn_;
  const int warp_turn_;  // That of the warp's first worker.
  const int first_slot_;
  const SoftmaxState* const states_;
  const Bf16* const latents_;
};

__device__ __forceinline__ void StoreLatent(const Merged& merged,
                                            KvFormat format, Bf16* latent) {
  const float4 mean =
      merged.latent *
      (merged.state.sum > 0 ? __fdividef(1, merged.state.sum) : 0);
  const unsigned first = threadIdx.x % kWorkerLanes * 4;
  Bf16* to = latent + PartialDim(format, first);
  to[PartialDim(format, 0)] = Narrow(mean.x);
  to[PartialDim(format, 1)] = Narrow(mean.y);
  to[PartialDim(format, 2)] = Narrow(mean.z);
  to[PartialDim(format, 3)] = Narrow(mean.w);
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    MergeKernel(const __grid_constant__ MergeJob job) {
  StartNextKernel();
  const MlaAttendParams& p = job.p;
  MergeShared& shared = *PinnedSharedMemory<MergeShared>();
  const int lane = Lane();
  const int warp = WarpIndex();
  const int first_row = blockIdx.z * (kWorkers >> job.row_worker_bits);
  const int rows =
      min(kWorkers >> job.row_worker_bits, p.batch.size - first_row);
  const int groups = CeilDiv(rows, 8);
  const int row = threadIdx.x / kWorkerLanes >> job.row_worker_bits;
  const PartialRange range =
      row < rows ? job.ranges[first_row + row] : PartialRange{};
  const int dim = lane % 4 * 8;
  uint4 weights[2][kBlockDims / 32];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int feature = blockIdx.y * kHeadDim + warp * 16 + lane / 4 * 2 + i;
#pragma unroll
    for (int k = 0; k < kBlockDims / 32; ++k) {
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
  const Merged merged = merger.Merge(shared);
  AwaitPreviousKernel();
  if (merger.is_first())
    StoreLatent(merged, p.cache.format, shared.latents[row]);
  __syncthreads();
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    const Bf16* latent = shared.latents[min(group * 8 + lane / 4, rows - 1)];
    float4 term = {};
#pragma unroll
    for (int k = 0; k < kBlockDims / 32; ++k) {
      MmaAcross(term, weights[0][k], weights[1][k],
                Load<uint4>(latent + dim + k * 32));
    }
    shared.terms_landed.Send(warp, &shared.terms[group][blockIdx.x][lane],
                             term);
  }

  if (warp >= groups) return;
  const int out_row = warp * 8 + lane % 4 * 2;
  Bf16* out = Pinned(AsBf16(p.out) +
                     ((first_row + out_row) * p.heads + blockIdx.y) * kHeadDim +
                     blockIdx.x * 16 + lane / 4 * 2);
  shared.terms_landed.Await(0);
  float4 total = {};
#pragma unroll
  for (const auto& term : shared.terms[warp]) total = total + term[lane];
  if (out_row < rows) Store(out, PackPair(total.x, total.z));
  if (out_row + 1 < rows)
    Store(out + p.heads * kHeadDim, PackPair(total.y, total.w));
}

__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    FoldKernel(const __grid_constant__ MergeJob job, FoldedHead* out) {
  AwaitPreviousKernel();
  const MlaAttendParams& p = job.p;
  const int row = (blockIdx.z * kWorkers + threadIdx.x / kWorkerLanes) >>
                  job.row_worker_bits;
  const PartialRange range =
      row < p.batch.size ? job.ranges[row] : PartialRange{};
  const RowMerger merger(job, range);
  const Merged merged = merger.Merge(*SharedMemory<MergeShared>());
  if (!merger.is_first() || row >= p.batch.size) return;

  const int ranks = p.cache.share.ranks;
  const int place = row % ranks * (p.batch.size / ranks) + row / ranks;
  FoldedHead& head = out[place * p.heads + blockIdx.y];
  const int dim = blockIdx.x * kBlockDims + threadIdx.x % kWorkerLanes * 4;
  Store(head.latent + dim, PackFour(merged.latent));
  if (dim == 0) head.state = merged.state;
}

MergeJob MakeJob(const Gpu& gpu, const MlaAttendParams& params,
                 const AttentionPlan& plan, const Partials& partials) {
  MergeJob job = {params, plan.ranges, partials,
                  std::countr_zero(unsigned{kWorkers})};
  // Where a multiprocessor has room for one block beside plain attention, rows
  // give up all but two workers to fit there. Trees have more to merge.
  const bool has_room =
      params.batch.plain && gpu.overlap &&
      gpu.shared_bytes > kMaxSharedBytes + sizeof(MergeShared);
  const auto room = [&] {
    const bool waits_beside = has_room && job.row_worker_bits > 1;
    return gpu.multiprocessors * (waits_beside ? 1 : 2);
  };
  while (job.row_worker_bits > 0 &&
         kBlocks * params.heads * job.clusters() > room())
    --job.row_worker_bits;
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
