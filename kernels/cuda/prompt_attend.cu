// Causal attention of a chunk's rows over one piece of expanded keys and
// values. A block takes 128 rows of one head, and a warp 32 of them, so that
// whatever it reads from shared memory serves two products.
//
// Weights are floats, so any reference near a row's largest score serves its
// softmax. A block takes those of its first tile, and looks no further. If a
// later score overflows them, it starts again and follows every tile.

#include <algorithm>
#include <cmath>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/prompt.h"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = kTileRows / kWarps;
constexpr int kBands = kWarpRows / 16;  // A band is the rows of one Mma.
constexpr int kResident = 2;
constexpr int kQuerySteps = kQueryDim / 16;

// Below any score, but finite: a row may see nothing of its split.
constexpr float kNoScore = -1e30F;

// Of a row's weights. It leaves room for the values that they multiply.
constexpr float kLargestSum = 0x1p80F;

// Values arrive while the keys are used, and the next keys while the values
// are.
struct AttendShared {
  uint4 queries[kWarps][kBands][kQuerySteps][kWarpSize];  // As Mma operands.
  HeadLine keys[kTileKeys];
  RopeLine rotated[kTileKeys];
  HeadLine values[kTileKeys];
  Barrier keys_landed;
  Barrier values_landed;
};

// Lane 4g + t has the rows g and g + 8 of each band, and of every eight
// columns those at 2t and 2t + 1.
template <int kColumns>
using Fragments = float4[kBands][kColumns / 8];

__device__ __forceinline__ float2& PairOf(float4& fragment, int half) {
  return reinterpret_cast<float2*>(&fragment)[half];
}

// Calls `visit(band, half, row)` for each of the lane's rows of the warp's.
template <typename Visit>
__device__ __forceinline__ void ForEachRow(Visit visit) {
  const int first = Lane() / 4;
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i) visit(i / 2, i % 2, i * 8 + first);
}

__device__ __forceinline__ void Score(const AttendShared& shared,
                                      Fragments<kTileKeys>& scores) {
  const int lane = Lane();
  const auto* queries = shared.queries[threadIdx.x / kWarpSize];
  const int key = lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int k = 0; k < kQueryDim; k += 16) {
    uint4 query[kBands];
#pragma unroll
    for (int b = 0; b < kBands; ++b) query[b] = queries[b][k / 16][lane];
#pragma unroll
    for (int n = 0; n < kTileKeys / 8; n += 2) {
      const Bf16* line = k < kHeadDim
                             ? &shared.keys[key + n * 8][k]
                             : &shared.rotated[key + n * 8][k - kHeadDim];
      const uint4 keys = LoadMatrices(line + lane / 8 % 2 * 8);
#pragma unroll
      for (int b = 0; b < kBands; ++b) {
        Mma(scores[b][n], query[b], keys.x, keys.y);
        Mma(scores[b][n + 1], query[b], keys.z, keys.w);
      }
    }
  }
}

// The warp's first row sees the tile's keys up to `last_seen`.
__device__ __forceinline__ void Mask(Fragments<kTileKeys>& scores,
                                     int last_seen) {
  ForEachRow([&](int band, int half, int row) {
    const int last = last_seen + row - static_cast<int>(threadIdx.x % 4 * 2);
#pragma unroll
    for (int n = 0; n < kTileKeys / 8; ++n) {
      float2& pair = PairOf(scores[band][n], half);
      if (n * 8 > last) pair.x = -INFINITY;
      if (n * 8 + 1 > last) pair.y = -INFINITY;
    }
  });
}

// The softmax-weighted sums of a warp's rows.
class WarpSums {
 public:
  __device__ __forceinline__ WarpSums(const PieceJob& job, int head, int split,
                                      int first_row)
      : job_(job),
        first_((split * job.rows + first_row) * job.heads + head),
        rows_(job.rows - first_row) {
    ForEachRow([&](int band, int half, int row) {
      states_[band][half] = {kNoScore, 0};
      if (job.begin == 0 || row >= rows_) return;
      states_[band][half] = StateOf(row);
      if (threadIdx.x % 4 != 0) states_[band][half].sum = 0;
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; ++n)
        PairOf(values_[band][n], half) = Load<float2>(ValuesOf(row) + n * 8);
    });
  }

  // Raises each row's reference to the largest of its `scores`.
  __device__ __forceinline__ void Follow(Fragments<kTileKeys>& scores) {
    ForEachRow([&](int band, int half, int) {
      SoftmaxState& state = states_[band][half];
      float most = -INFINITY;
#pragma unroll
      for (float4& fragment : scores[band]) {
        const float2 pair = PairOf(fragment, half);
        most = fmaxf(most, fmaxf(pair.x, pair.y));
      }
      most = fmaxf(most * job_.scale, state.max);
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 1));
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, 2));
      const float decay = QuickExp2(state.max - most);
      state = {most, state.sum * decay};
#pragma unroll
      for (float4& fragment : values_[band]) {
        float2& pair = PairOf(fragment, half);
        pair = {pair.x * decay, pair.y * decay};
      }
    });
  }

  __device__ __forceinline__ void Add(const AttendShared& shared,
                                      Fragments<kTileKeys>& scores) {
    const int lane = Lane();
#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
      uint4 weights[kBands];
#pragma unroll
      for (int b = 0; b < kBands; ++b) {
        const auto weigh = [&](int n, int half) {
          SoftmaxState& state = states_[b][half];
          const float2 pair = PairOf(scores[b][2 * k + n], half);
          const float x = QuickExp2(fmaf(pair.x, job_.scale, -state.max));
          const float y = QuickExp2(fmaf(pair.y, job_.scale, -state.max));
          state.sum += x + y;
          return PackPair(x, y);
        };
        weights[b] = {weigh(0, 0), weigh(0, 1), weigh(1, 0), weigh(1, 1)};
      }
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; n += 2) {
        const uint4 values = LoadMatricesTransposed(
            &shared.values[k * 16 + lane % 16][n * 8 + lane / 16 * 8]);
#pragma unroll
        for (int b = 0; b < kBands; ++b) {
          Mma(values_[b][n], weights[b], values.x, values.y);
          Mma(values_[b][n + 1], weights[b], values.z, values.w);
        }
      }
    }
  }

  __device__ __forceinline__ bool Overflowed() const {
    bool any = false;
    ForEachRow([&](int band, int half, int) {
      any |= states_[band][half].sum > kLargestSum;
    });
    return any;
  }

  __device__ __forceinline__ void Save() {
    ForEachRow([&](int band, int half, int row) {
      SoftmaxState state = states_[band][half];
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, 1);
      state.sum += __shfl_xor_sync(kAllLanes, state.sum, 2);
      if (row >= rows_) return;
      if (threadIdx.x % 4 == 0) StateOf(row) = state;
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; ++n)
        Store(ValuesOf(row) + n * 8, PairOf(values_[band][n], half));
    });
  }

 private:
  __device__ SoftmaxState& StateOf(int row) const {
    return job_.sums.states[first_ + row * job_.heads];
  }
  __device__ float* ValuesOf(int row) const {
    return job_.sums.values + int64_t{first_ + row * job_.heads} * kHeadDim +
           threadIdx.x % 4 * 2;
  }

  const PieceJob& job_;
  int first_;
  int rows_;
  Fragments<kHeadDim> values_ = {};
  SoftmaxState states_[kBands][2];  // A lane's `sum` is of its own columns.
};

// A lane reads back only what it stores here. Rows past the end repeat the
// last.
__device__ __forceinline__ void LoadBand(const PieceJob& job, int head,
                                         int first_row,
                                         uint4 (&to)[kQuerySteps][kWarpSize]) {
  const int lane = Lane();
  const auto pair = [&](int half, int column) {
    const int64_t row = min(first_row + half * 8 + lane / 4, job.rows - 1);
    return Load<uint32_t>(job.queries + (row * job.heads + head) * kMlaCellDim +
                          lane % 4 * 2 + column);
  };
  uint4 operands[kQuerySteps];
#pragma unroll
  for (int k = 0; k < kQueryDim; k += 16)
    operands[k / 16] = {pair(0, k), pair(1, k), pair(0, k + 8), pair(1, k + 8)};
#pragma unroll
  for (int step = 0; step < kQuerySteps; ++step)
    to[step][lane] = operands[step];
}

// The tiles of the piece that the rows before `end_row` can see.
__host__ __device__ int SeenTiles(const PieceJob& job, int end_row) {
  const int end = std::min(job.end, job.position + std::min(end_row, job.rows));
  return CeilDiv(std::max(end - job.begin, 0), kTileKeys);
}

// The last rows see the most, so their blocks come first.
__global__ void __launch_bounds__(kThreads, kResident)
    AttendPieceKernel(const __grid_constant__ PieceJob job) {
  AttendShared& shared = *SharedMemory<AttendShared>();
  const int warp = WarpIndex();
  const int head = blockIdx.x;
  const int split = blockIdx.y;
  const int block_row = (gridDim.z - 1 - blockIdx.z) * kTileRows;
  const int warp_row = block_row + warp * kWarpRows;
  const int seen = SeenTiles(job, block_row + kTileRows);
  const int begin = seen * split / job.splits * kTileKeys;
  const int end = seen * (split + 1) / job.splits * kTileKeys;

  const int of_head = head * job.piece.capacity;
  const auto fetch_keys = [&](int token) {
    if (warp != 0 || token == end || !ElectLane()) return;
    FenceBeforeBulkCopy();
    Barrier& landed = shared.keys_landed;
    landed.ArriveExpecting(sizeof shared.keys + sizeof shared.rotated);
    landed.Copy(shared.keys, job.piece.keys + (of_head + token),
                sizeof shared.keys, CachePolicy(/*read_once=*/false));
    landed.Copy(shared.rotated, job.piece.rotated + token,
                sizeof shared.rotated, CachePolicy(/*read_once=*/false));
  };
  const auto fetch_values = [&](int token) {
    if (warp != 1 || token == end || !ElectLane()) return;
    FenceBeforeBulkCopy();
    Barrier& landed = shared.values_landed;
    landed.ArriveExpecting(sizeof shared.values);
    landed.Copy(shared.values, job.piece.values + (of_head + token),
                sizeof shared.values, CachePolicy(/*read_once=*/false));
  };
  if (threadIdx.x == 0) {
    shared.keys_landed.Init(1);
    shared.values_landed.Init(1);
  }
  __syncthreads();
  AwaitPreviousKernel();

  for (int b = 0; b < kBands; ++b) {
    LoadBand(job, head, warp_row + b * 16, shared.queries[warp][b]);
  }
  int round = 0;
  for (bool careful = false;; careful = true) {
    fetch_keys(begin);
    fetch_values(begin);
    WarpSums sums(job, head, split, warp_row);
#pragma unroll 1
    for (int token = begin; token < end; token += kTileKeys, round ^= 1) {
      Fragments<kTileKeys> scores = {};
      shared.keys_landed.Await(round);
      Score(shared, scores);
      __syncthreads();
      fetch_keys(token + kTileKeys);
      const int last_seen = job.position + warp_row - job.begin - token;
      if (last_seen < kTileKeys - 1) Mask(scores, last_seen);
      if (careful || token == begin) sums.Follow(scores);
      shared.values_landed.Await(round);
      sums.Add(shared, scores);
      __syncthreads();
      fetch_values(token + kTileKeys);
    }
    // Only the vote tells the compiler that the warp does not diverge.
    if (careful || !__any_sync(kAllLanes, __syncthreads_or(sums.Overflowed())))
      return sums.Save();
  }
}

}  // namespace

int ChooseSplits(const PieceJob& job, const Gpu& gpu) {
  constexpr int kMostSplits = 32;
  constexpr double kStartAndEnd = 3;  // Of a block, in tiles.
  const int room =
      gpu.multiprocessors *
      std::min<int>(kResident, gpu.shared_bytes / sizeof(AttendShared));
  const int blocks = CeilDiv(job.rows, kTileRows) * job.heads;
  const double longest = SeenTiles(job, job.rows);
  const double mean = (SeenTiles(job, kTileRows) + longest) / 2;
  const auto time = [&](int splits) {
    return std::max(
        longest / splits + kStartAndEnd,
        CeilDiv(blocks * splits, room) * (mean / splits + kStartAndEnd));
  };
  int best = 1;
  const int most = std::min(kMostSplits, job.sums.capacity / job.rows);
  for (int splits = 2; splits <= most; ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

void AttendPiece(Queue& queue, const PieceJob& job) {
  static_assert(sizeof(AttendShared) <= kMaxSharedBytes);
  queue.Launch(
      AttendPieceKernel,
      {.blocks = dim3(job.heads, job.splits, CeilDiv(job.rows, kTileRows)),
       .threads = kThreads,
       .shared_bytes = sizeof(AttendShared)},
      job);
}

}  // namespace kdtree::cuda
