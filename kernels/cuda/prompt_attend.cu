// Causal attention of a chunk's rows over one piece of expanded keys and
// values. A block takes 128 rows of one head, and a warp 32 of them, so that
// whatever it reads from shared memory serves two products.

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/prompt.h"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpRows = kTileRows / kWarps;
constexpr int kBands = kWarpRows / 16;  // A band is the rows of one Mma.
constexpr int kResident = 2;

// Below any score, but finite: a row may see nothing of its split.
constexpr float kNoScore = -1e30F;

// A row's sums are rescaled only if a score passes their reference by this
// much, in base 2. After the first tiles that is rare.
constexpr float kHeadroom = 8;

// Lines are padded against bank conflicts. Values arrive while the keys are
// used, and the next keys while the values are.
struct AttendShared {
  Bf16 queries[kTileRows][kQueryDim + 8];
  Bf16 keys[kTileKeys][kQueryDim + 8];
  Bf16 values[kTileKeys][kHeadDim + 8];
};

// Starts to copy kColumns of each line. Lines from `lines` on repeat the last.
template <int kColumns, int kLines, int kPitch>
__device__ __forceinline__ void FetchLines(Bf16 (&to)[kLines][kPitch],
                                           int to_column, const Bf16* from,
                                           int stride, int lines = kLines) {
  constexpr int kAtOnce = kThreads / 8;
  const int first = threadIdx.x / 8;
  const int column = threadIdx.x % 8 * 8;
  // Pinned, or the address of every line would stay in a register of its own.
  stride = Pinned(stride);
#pragma unroll
  for (int i = 0; i < kLines; i += kAtOnce) {
    const int line = lines == kLines ? first + i : min(first + i, lines - 1);
    const Bf16* source = from + (line * stride + column);
#pragma unroll
    for (int k = 0; k < kColumns; k += 64)
      CopyAsync(&to[first + i][to_column + column + k], source + k);
  }
}

// Lane 4g + t has the rows g and g + 8 of each band, and of every eight columns
// those at 2t and 2t + 1.
template <int kColumns>
using Fragments = float4[kBands][kColumns / 8];

__device__ __forceinline__ float2& PairOf(float4& fragment, int half) {
  return reinterpret_cast<float2*>(&fragment)[half];
}

// Calls `visit(band, half, row)` for each of the lane's rows of the warp's.
template <typename Visit>
__device__ __forceinline__ void ForEachRow(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i)
    visit(i / 2, i % 2, i * 8 + static_cast<int>(threadIdx.x % kWarpSize / 4));
}

__device__ __forceinline__ void Score(const AttendShared& shared,
                                      Fragments<kTileKeys>& scores) {
  const int lane = threadIdx.x % kWarpSize;
  const int row = threadIdx.x / kWarpSize * kWarpRows + lane % 16;
  const int key = lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int k = 0; k < kQueryDim; k += 16) {
    uint4 queries[kBands];
#pragma unroll
    for (int b = 0; b < kBands; ++b)
      queries[b] =
          LoadMatrices(&shared.queries[row + b * 16][k + lane / 16 * 8]);
#pragma unroll
    for (int n = 0; n < kTileKeys / 8; n += 2) {
      const uint4 keys =
          LoadMatrices(&shared.keys[key + n * 8][k + lane / 8 % 2 * 8]);
#pragma unroll
      for (int b = 0; b < kBands; ++b) {
        Mma(scores[b][n], queries[b], keys.x, keys.y);
        Mma(scores[b][n + 1], queries[b], keys.z, keys.w);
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

  __device__ __forceinline__ void Add(const AttendShared& shared,
                                      Fragments<kTileKeys>& scores) {
    const int lane = threadIdx.x % kWarpSize;
    const float scale = job_.scale * kLog2E;
    MakeRoomFor(scores, scale);
#pragma unroll
    for (int k = 0; k < kTileKeys / 16; ++k) {
      uint4 weights[kBands];
#pragma unroll
      for (int b = 0; b < kBands; ++b) {
        const auto weigh = [&](int n, int half) {
          SoftmaxState& state = states_[b][half];
          const float2 pair = PairOf(scores[b][2 * k + n], half);
          const float x = QuickExp2(fmaf(pair.x, scale, -state.max));
          const float y = QuickExp2(fmaf(pair.y, scale, -state.max));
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
  __device__ __forceinline__ void MakeRoomFor(Fragments<kTileKeys>& scores,
                                              float scale) {
    float largest[kBands][2];
    bool cramped = false;
    ForEachRow([&](int band, int half, int) {
      float most = -INFINITY;
#pragma unroll
      for (float4& fragment : scores[band]) {
        const float2 pair = PairOf(fragment, half);
        most = fmaxf(most, fmaxf(pair.x, pair.y));
      }
      largest[band][half] = most * scale;
      cramped |= most * scale > states_[band][half].max + kHeadroom;
    });
    if (!__any_sync(kAllLanes, cramped)) return;
    ForEachRow([&](int band, int half, int) {
      SoftmaxState& state = states_[band][half];
      float most = fmaxf(largest[band][half], state.max);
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

// The tiles of the piece that the rows before `end_row` can see.
__host__ __device__ int SeenTiles(const PieceJob& job, int end_row) {
  const int end = std::min(job.end, job.position + std::min(end_row, job.rows));
  return CeilDiv(std::max(end - job.begin, 0), kTileKeys);
}

// The last rows see the most, so their blocks come first.
__global__ void __launch_bounds__(kThreads, kResident)
    AttendPieceKernel(const __grid_constant__ PieceJob job) {
  AwaitPreviousKernel();
  AttendShared& shared = *SharedMemory<AttendShared>();
  const int head = blockIdx.x;
  const int split = blockIdx.y;
  const int block_row = (gridDim.z - 1 - blockIdx.z) * kTileRows;
  const int warp_row = block_row + WarpIndex() * kWarpRows;
  const int seen = SeenTiles(job, block_row + kTileRows);
  const int first_tile = seen * split / job.splits;
  const int end_tile = seen * (split + 1) / job.splits;

  const int width = job.heads * kHeadDim;
  const auto of_head = [&](const Bf16* all, int tile) {
    return all + (tile * kTileKeys * width + head * kHeadDim);
  };
  const auto fetch_keys = [&](int tile) {
    if (tile == end_tile) return;
    FetchLines<kHeadDim>(shared.keys, 0, of_head(job.piece.keys, tile), width);
    FetchLines<kRopeDim>(shared.keys, kHeadDim,
                         job.piece.rotated + tile * kTileKeys * kRopeDim,
                         kRopeDim);
  };
  const auto await = [] {
    CommitCopies();
    AwaitCopies<0>();
    __syncthreads();
  };
  if (first_tile < end_tile) {
    FetchLines<kQueryDim>(
        shared.queries, 0,
        job.queries + (int64_t{block_row} * job.heads + head) * kMlaCellDim,
        job.heads * kMlaCellDim, job.rows - block_row);
  }
  fetch_keys(first_tile);

  WarpSums sums(job, head, split, warp_row);
  for (int tile = first_tile; tile < end_tile; ++tile) {
    await();
    FetchLines<kHeadDim>(shared.values, 0, of_head(job.piece.values, tile),
                         width);
    Fragments<kTileKeys> scores = {};
    Score(shared, scores);
    await();
    fetch_keys(tile + 1);
    const int last_seen =
        job.position + warp_row - job.begin - tile * kTileKeys;
    if (last_seen < kTileKeys - 1) Mask(scores, last_seen);
    sums.Add(shared, scores);
  }
  sums.Save();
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
