// The drafter's attention, split along the context.
//
// A stream's KV is a run of tiles: its own block, then the pages in its window.
// The streams share a fixed grid in proportion to their tiles, and each thread
// block takes one split of one stream for up to eight heads of one KV head. A
// warp's MMA rows are the eight block rows of two heads.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "kernels/arena.h"
#include "kernels/cuda/draft.h"
#include "kernels/cuda/draft_feed.cuh"
#include "kernels/cuda/draft_head.cuh"
#include "kernels/cuda/draft_merge.h"
#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kGroupHeads = 8;
constexpr int kThreads = kGroupHeads / 2 * kWarpSize;
static_assert(kThreads == kFeedThreads);
// A split's result is as large as two tiles, so a shorter one cannot pay.
constexpr int kMinSplitTiles = 2;
// 1 / sqrt(kHeadDim), for a softmax in base 2.
constexpr float kScoreScale = 0.08838834764831845F * kLog2E;

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Assignment {
  int stream;  // -1 for a spare block.
  SplitRange range;
};

struct Shared {
  alignas(16) std::byte feed[std::max(sizeof(Bf16Feed), sizeof(Fp8Feed))];
  Bf16 queries[kGroupHeads * kBlockSize][kHeadDim + kTilePiece];
  Scan::TempStorage scan;
  Assignment assignment;
};

// Deals out about `splits` blocks, and at least one to each stream. Every block
// works this out for itself, while the previous kernel is still running.
__device__ Assignment Assign(const Batch& batch, int window, int splits,
                             Shared& shared) {
  const int streams = batch.size / kBlockSize;
  const int per_thread = CeilDiv(streams, kThreads);
  const int begin = threadIdx.x * per_thread;
  const int end = std::min(begin + per_thread, streams);
  const auto tiles_of = [&](int stream) {
    return TileCount(batch.rows[stream * kBlockSize], window);
  };
  if (threadIdx.x == 0) shared.assignment.stream = -1;

  int my_tiles = 0;
  for (int stream = begin; stream < end; ++stream) my_tiles += tiles_of(stream);
  int all_tiles = 0;
  Scan(shared.scan).ExclusiveSum(my_tiles, my_tiles, all_tiles);
  __syncthreads();

  const auto splits_of = [&](int stream) {
    const int tiles = tiles_of(stream);
    if (tiles == 0) return 0;
    return std::min(std::max(tiles * splits / all_tiles, 1),
                    CeilDiv(tiles, kMinSplitTiles));
  };
  int first = 0;
  for (int stream = begin; stream < end; ++stream) first += splits_of(stream);
  Scan(shared.scan).ExclusiveSum(first, first);
  const int block = blockIdx.x;
  for (int stream = begin; stream < end; ++stream) {
    const SplitRange range = {.first = first, .count = splits_of(stream)};
    first += range.count;
    if (block >= range.first && block < first)
      shared.assignment = {stream, range};
  }
  __syncthreads();
  return shared.assignment;
}

__host__ __device__ int GroupsPerKvHead(const DraftAttendParams& params) {
  return CeilDiv(params.heads / params.kv_heads, kGroupHeads);
}

__device__ DraftSplit MakeSplit(const DraftAttendParams& params,
                                const Assignment& assignment) {
  const Row& root = params.batch.rows[assignment.stream * kBlockSize];
  const int tiles = TileCount(root, params.window);
  const int index = blockIdx.x - assignment.range.first;
  const int sharing = params.heads / params.kv_heads;
  const int kv_head = blockIdx.y / GroupsPerKvHead(params);
  const int group = blockIdx.y % GroupsPerKvHead(params);
  const int first_head = kv_head * sharing + group * kGroupHeads;
  return {
      .stream = assignment.stream,
      .slot = root.slot,
      .context = root.position,
      .window = params.window,
      .causal = params.window > 0 && params.variant->causal,
      .first_tile = tiles * index / assignment.range.count,
      .end_tile = tiles * (index + 1) / assignment.range.count,
      .kv_head = kv_head,
      .first_head = first_head,
      .end_head = std::min(first_head + kGroupHeads, (kv_head + 1) * sharing)};
}

// Awaits the previous kernel, then puts the group's queries in shared memory,
// and the block's own keys and values too if the split starts with them.
__device__ __forceinline__ void StageBlock(const DraftAttendParams& params,
                                           const DraftSplit& split,
                                           Shared& shared, DraftTile& first) {
  // Two sets of lanes share a row. Each takes every other query; then one takes
  // the key and the other the value.
  static_assert(kThreads == 2 * kBlockSize * kLanesPerHead);
  const int row = threadIdx.x / kLanesPerHead % kBlockSize;
  const int set = threadIdx.x / kLanesPerHead / kBlockSize;
  const HeadRotation rotation(params.rotary, split.context + row);
  const HeadPart query_weight = LoadHead(params.query_norm.weight);
  const HeadPart key_weight = LoadHead(params.key_norm.weight);
  AwaitPreviousKernel();

  const Bf16* qkv =
      AsBf16(params.qkv) + int64_t{split.stream * kBlockSize + row} *
                               (params.heads + 2 * params.kv_heads) * kHeadDim;
  HeadPart queries[kGroupHeads / 2];
#pragma unroll
  for (int i = 0; i < kGroupHeads / 2; ++i) {
    // A short group repeats its last head.
    const int head =
        std::min(split.first_head + 2 * i + set, split.end_head - 1);
    queries[i] = LoadHead(qkv + head * kHeadDim);
  }
  HeadPart own =
      LoadHead(qkv + (params.heads + 2 * split.kv_head + set) * kHeadDim);

#pragma unroll
  for (int i = 0; i < kGroupHeads / 2; ++i) {
    StoreHead(shared.queries[(2 * i + set) * kBlockSize + row],
              rotation.NormalizeAndRotate(queries[i], query_weight,
                                          params.query_norm.epsilon));
  }
  if (split.first_tile > 0) return;
  if (set == 0) {
    own = rotation.NormalizeAndRotate(own, key_weight, params.key_norm.epsilon);
  }
  StoreHead(&first[row][set * kHeadDim], own);
}

// The running softmax of one query. Four adjacent lanes share it.
struct Softmax {
  float peak = -0x1p127F;  // Finite, for a query that sees none of a tile.
  float mass = 0;          // This lane's part, relative to the peak.

  // Returns the factor by which all earlier terms shrink.
  __device__ float Raise(float score) {
    score = fmaxf(score, __shfl_xor_sync(kAllLanes, score, 1));
    score = fmaxf(score, __shfl_xor_sync(kAllLanes, score, 2));
    const float previous = peak;
    peak = fmaxf(peak, score);
    const float shrink = QuickExp2(previous - peak);
    mass *= shrink;
    return shrink;
  }

  // Returns the weights of two scores, as an MMA operand.
  __device__ uint32_t Weigh(float first, float second) {
    first = QuickExp2(first - peak);
    second = QuickExp2(second - peak);
    mass += first + second;
    return PackPair(first, second);
  }

  __device__ float TotalMass() const {
    const float half = mass + __shfl_xor_sync(kAllLanes, mass, 1);
    return half + __shfl_xor_sync(kAllLanes, half, 2);
  }
};

// A warp's attention for two heads. In each MMA accumulator, x and y belong to
// the first head, and z and w to the second.
class WarpAttention {
 public:
  __device__ WarpAttention(const Shared& shared, float scale) : scale_(scale) {
    const int row = threadIdx.x / kWarpSize * 16 + Lane() % 16;
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      queries_[k] =
          LoadMatrices(&shared.queries[row][16 * k + Lane() / 16 * 8]);
    }
  }

  __device__ void Attend(const DraftSplit& split, int index,
                         const DraftTile& tile) {
    float4 scores[kPageTokens / 8] = {};
    Score(tile, split.SeenBy(Lane() / 4, index), scores);

    float2 peaks = {-INFINITY, -INFINITY};
#pragma unroll
    for (const float4& score : scores) {
      peaks = {fmaxf(peaks.x, fmaxf(score.x, score.y)),
               fmaxf(peaks.y, fmaxf(score.z, score.w))};
    }
    const float first = softmax_[0].Raise(peaks.x);
    const float second = softmax_[1].Raise(peaks.y);
#pragma unroll
    for (float4& sum : sums_) sum = sum * float4{first, first, second, second};

#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
      const float4 low = scores[2 * k];
      const float4 high = scores[2 * k + 1];
      const uint4 weights = {
          softmax_[0].Weigh(low.x, low.y), softmax_[1].Weigh(low.z, low.w),
          softmax_[0].Weigh(high.x, high.y), softmax_[1].Weigh(high.z, high.w)};
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; n += 2) {
        const uint4 values = LoadMatricesTransposed(
            &tile[16 * k + Lane() % 16][kHeadDim + 8 * (n + Lane() / 16)]);
        Mma(sums_[n], weights, values.x, values.y);
        Mma(sums_[n + 1], weights, values.z, values.w);
      }
    }
  }

  __device__ void Write(const DraftSplit& split, int heads,
                        const DraftPartials& partials) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float mass = softmax_[half].TotalMass();
      const int head = split.first_head + threadIdx.x / kWarpSize * 2 + half;
      if (head >= split.end_head) continue;
      const int64_t query =
          (int64_t{blockIdx.x} * kBlockSize + Lane() / 4) * heads + head;
      if (Lane() % 4 == 0) {
        partials.log_masses[query] = softmax_[half].peak + log2f(mass);
      }
      float* out = partials.values + query * kHeadDim + Lane() % 4 * 2;
      const float scale = mass > 0 ? 1 / mass : 0;
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; ++n) {
        const float4 sum = sums_[n] * scale;
        Store(out + 8 * n,
              half == 0 ? float2{sum.x, sum.y} : float2{sum.z, sum.w});
      }
    }
  }

 private:
  __device__ void Score(const DraftTile& tile, Visible visible,
                        float4 (&scores)[kPageTokens / 8]) const {
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; k += 2) {
#pragma unroll
      for (int n = 0; n < kPageTokens / 8; ++n) {
        const uint4 keys =
            LoadMatrices(&tile[8 * n + Lane() % 8][16 * k + Lane() / 8 * 8]);
        Mma(scores[n], queries_[k], keys.x, keys.y);
        Mma(scores[n], queries_[k + 1], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int n = 0; n < kPageTokens / 8; ++n) {
      const int token = 8 * n + Lane() % 4 * 2;
      const float even = visible.Has(token) ? 0 : -INFINITY;
      const float odd = visible.Has(token + 1) ? 0 : -INFINITY;
      scores[n] = scores[n] * scale_ + float4{even, odd, even, odd};
    }
  }

  float scale_;
  uint4 queries_[kHeadDim / 16];
  float4 sums_[kHeadDim / 8] = {};
  Softmax softmax_[2];
};

template <typename Feed>
__global__ void __launch_bounds__(kThreads, 1)
    AttendKernel(DraftAttendParams params, int splits, DraftPartials partials) {
  Shared& shared = *SharedMemory<Shared>();
  const Assignment assignment =
      Assign(params.batch, params.window, splits, shared);
  if (assignment.stream < 0) {
    AwaitPreviousKernel();
    return;
  }
  const DraftSplit split = MakeSplit(params, assignment);
  const float scale = kScoreScale * params.variant->score_gain;
  Feed& feed = *reinterpret_cast<Feed*>(shared.feed);
  StageBlock(params, split, shared, feed.Start(params, split));
  __syncthreads();

  WarpAttention attention(shared, scale);
  for (int tile = split.first_tile; tile < split.end_tile; ++tile)
    attention.Attend(split, tile, feed.Take(params, split, tile));
  attention.Write(split, params.heads, partials);
  if (split.first_tile == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
    partials.ranges[split.stream] = assignment.range;
  }
}

// How many blocks of AttendKernel the GPU holds at once.
int ResidentBlocks(const Gpu& gpu) {
  return gpu.multiprocessors *
         std::max(static_cast<int>(gpu.shared_bytes / sizeof(Shared)), 1);
}

// `results` counts one for each head of each split.
DraftPartials CarvePartials(Arena& arena, size_t results, int streams) {
  return {.values = arena.Take<float>(results * kBlockSize * kHeadDim),
          .log_masses = arena.Take<float>(results * kBlockSize),
          .ranges = arena.Take<SplitRange>(streams)};
}

}  // namespace

size_t DraftScratchBytes(const OpLimits& limits, const Gpu& gpu) {
  if (limits.draft_heads == 0) return 0;
  // At most one wave of full groups, and one more split for each stream.
  Arena arena;
  CarvePartials(
      arena,
      ResidentBlocks(gpu) * kGroupHeads + limits.streams * limits.draft_heads,
      limits.streams);
  return arena.used();
}

void DraftAttend(Queue& queue, std::byte* scratch,
                 const DraftAttendParams& params) {
  const int streams = params.batch.size / kBlockSize;
  if (streams == 0) return;
  const int groups = params.kv_heads * GroupsPerKvHead(params);
  const int splits = ResidentBlocks(queue.gpu()) / groups;
  // A stream whose share rounds down to nothing still needs a block.
  const int blocks = splits + streams;

  Arena arena(scratch);
  const DraftPartials partials =
      CarvePartials(arena, blocks * params.heads, streams);
  queue.Launch(params.cache.format == KvFormat::kFp8 ? AttendKernel<Fp8Feed>
                                                     : AttendKernel<Bf16Feed>,
               {.blocks = dim3(blocks, groups),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared)},
               params, splits, partials);
  MergeDraftSplits(queue, params, partials, splits / streams);
}

}  // namespace kdtree::cuda
