// Finishes MlaProject: absorbs and rotates the queries, and fills the cache.
//
// The launch for query_up settles the first product's results, so the norms are
// worked out before the wait. A model with a single q_proj has no such launch.

#include <algorithm>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_cache.cuh"
#include "kernels/cuda/mla_query.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 8;  // Also the rows that a block takes at a time.
constexpr int kWarpFeatures = 16;
constexpr int kBlocksPerHead = kLatentDim / (kWarps * kWarpFeatures);
constexpr int kColumnGroups = kHeadDim / 32;

// A warp writes one row's cell.
__device__ void CacheRows(const MlaProjectParams& p, const MlaProjections& in) {
  const int lane = Lane();
  const uint64_t turns = p.rotary.turns[lane];
  uint2 gain[kLatentPieces];
#pragma unroll
  for (int i = 0; i < kLatentPieces; ++i)
    gain[i] = Load<uint2>(p.weights.latent_norm + (i * kWarpSize + lane) * 4);
  if (p.weights.query_norm == nullptr) AwaitEarlierKernels();

  for (int r = blockIdx.y * kWarps + threadIdx.x / kWarpSize; r < p.batch.size;
       r += gridDim.y * kWarps) {
    const Row row = p.batch.rows[r];
    const float* from =
        in.down + int64_t{r} * p.weights.down.rows + p.weights.query_rank();
    const auto key = Load<float2>(from + kLatentDim + lane * 2);
    float4 latent[kLatentPieces];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLatentPieces; ++i) {
      latent[i] = Load<float4>(from + (i * kWarpSize + lane) * 4);
      squares += SumOfSquares(latent[i]);
    }
    const float inverse_rms =
        InverseRms(WarpSum(squares), kLatentDim, kLatentNormEpsilon);
    AwaitPreviousKernel();
    if (row.is_padding()) continue;
#pragma unroll
    for (int i = 0; i < kLatentPieces; ++i)
      latent[i] = latent[i] * inverse_rms * UnpackFour(gain[i]);
    StoreMlaCell(p.cache, p.layer, row.cell, latent,
                 Rotate(key, row.position, turns, p.rotary.amplitude));
  }
}

// A warp keeps 16 rows of one head's key_up in registers.
__device__ void AbsorbQueries(const MlaProjectParams& p,
                              const MlaProjections& in) {
  const int lane = Lane();
  const int warp = threadIdx.x / kWarpSize;
  const int heads = p.weights.heads;
  const int head = blockIdx.x / kBlocksPerHead;
  const int part = blockIdx.x % kBlocksPerHead;
  const int feature = (part * kWarps + warp) * kWarpFeatures + lane / 4 * 2;
  const uint64_t turns = p.rotary.turns[lane];
  uint4 weights[2][kColumnGroups];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int k = 0; k < kColumnGroups; ++k) {
      weights[i][k] = LoadWeights(p.weights.key_up.data +
                                  (head * kLatentDim + feature + i) * kHeadDim +
                                  k * 32 + lane % 4 * 8);
    }
  }
  const auto query = [&](int row) {
    return in.queries +
           (int64_t{min(row, p.batch.size - 1)} * heads + head) * kQueryDim;
  };
  const auto absorbed = [&](int row) {
    return AsBf16(p.queries) + (int64_t{row} * heads + head) * kMlaCellDim;
  };
  float* inverse_rms_by_warp = SharedMemory<float>();
  for (int first = blockIdx.y * kWarps; first < p.batch.size;
       first += gridDim.y * kWarps) {
    const int row = min(first + warp, p.batch.size - 1);
    const int position = p.batch.rows[row].position;
    const float inverse_rms = QueryInverseRms(p.weights, in, row);
    if (lane == 0) inverse_rms_by_warp[warp] = inverse_rms;
    const float2 turn =
        Rotate({1, 0}, position, turns, p.rotary.amplitude * inverse_rms);
    const Bf16* own = Pinned(query(row) + kHeadDim + lane * 2);
    const Bf16* column = Pinned(query(first + lane / 4) + lane % 4 * 8);
    Bf16* out = Pinned(absorbed(first + lane % 4 * 2) + feature);
    __syncthreads();
    const auto scales = Load<float2>(inverse_rms_by_warp + lane % 4 * 2);
    AwaitPreviousKernel();

    const float2 pair = UnpackPair(Load<uint32_t>(own));
    uint4 x[kColumnGroups];
#pragma unroll
    for (int k = 0; k < kColumnGroups; ++k) x[k] = Load<uint4>(column + k * 32);
    float4 sums = {};
#pragma unroll
    for (int k = 0; k < kColumnGroups; ++k)
      MmaAcross(sums, weights[0][k], weights[1][k], x[k]);
    const int rows_left = p.batch.size - first - lane % 4 * 2;
    if (rows_left > 0)
      Store(out, PackPair(sums.x * scales.x, sums.z * scales.x));
    if (rows_left > 1) {
      Store(out + heads * kMlaCellDim,
            PackPair(sums.y * scales.y, sums.w * scales.y));
    }
    if (part == 0 && first + warp < p.batch.size) {
      Store(absorbed(row) + kLatentDim + lane * 2,
            PackPair(pair.x * turn.x - pair.y * turn.y,
                     pair.x * turn.y + pair.y * turn.x));
    }
    __syncthreads();
  }
}

// Few enough registers that attention can start beside it.
__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    AbsorbAndCacheKernel(const __grid_constant__ MlaProjectParams params,
                         MlaProjections projections) {
  StartNextKernel();
  if (blockIdx.x + 1 == gridDim.x) return CacheRows(params, projections);
  AbsorbQueries(params, projections);
}

}  // namespace

void AbsorbAndCache(Queue& queue, const MlaProjectParams& params,
                    const MlaProjections& projections) {
  const int columns = params.weights.heads * kBlocksPerHead + 1;
  const int rows =
      std::min(CeilDiv(params.batch.size, kWarps),
               std::max(queue.gpu().multiprocessors / columns, 1) * 2);
  queue.Launch(AbsorbAndCacheKernel,
               {.blocks = dim3(columns, rows),
                .threads = kWarps * kWarpSize,
                .shared_bytes = kWarps * sizeof(float)},
               params, projections);
}

}  // namespace kdtree::cuda
