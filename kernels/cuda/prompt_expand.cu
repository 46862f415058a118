// All that surrounds the attention of an expanded chunk: choosing the chunks,
// making their queries, keys and values, and merging the splits.

#include <algorithm>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla_cache.cuh"
#include "kernels/cuda/mla_query.cuh"
#include "kernels/cuda/prompt.h"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 8;

// Tokens times heads, in a piece and at least in the sums: 64 MiB of each.
constexpr int kScratchTokenHeads = 1 << 17;

// In products of attention, for one head.
bool IsQuickerExpanded(const Chunk& chunk) {
  // A dense product is about twice as quick as one of attention.
  constexpr double kUpProjection = 2 * kHeadDim * kLatentDim / 2;
  constexpr double kLaunches = 3e7;
  const double rows = chunk.tokens;
  const double keys = chunk.position + rows / 2;
  const double absorbed =
      rows * (keys * (kMlaCellDim + kLatentDim) + 4 * kUpProjection);
  const double expanded =
      RoundUp(chunk.tokens, kTileRows) * keys * (kQueryDim + kHeadDim) +
      (chunk.position + rows) * kUpProjection + kLaunches;
  return expanded < absorbed;
}

Grid WarpPerItem(int items) {
  return {.blocks = dim3(CeilDiv(items, kWarps)),
          .threads = kWarps * kWarpSize};
}

__device__ int Item() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }

// An item is a row.
__global__ void RotateQueriesKernel(const __grid_constant__ MlaProjectParams p,
                                    MlaProjections in) {
  AwaitPreviousKernel();
  const int lane = Lane();
  const int64_t row = Item();
  if (row >= p.batch.size) return;
  const float inverse_rms = QueryInverseRms(p.weights, in, row);

  const int heads = p.weights.heads;
  const int position = p.batch.rows[row].position;
  const uint64_t turns = p.rotary.turns[lane];
  const Bf16* __restrict__ from = in.queries + row * heads * kQueryDim;
  Bf16* __restrict__ to = AsBf16(p.queries) + row * heads * kMlaCellDim;
#pragma unroll 4
  for (int head = 0; head < heads; ++head) {
    const float4 plain = UnpackFour(Load<uint2>(from + lane * 4));
    const float2 rotated =
        Rotate(UnpackPair(Load<uint32_t>(from + kHeadDim + lane * 2)), position,
               turns, p.rotary.amplitude * inverse_rms);
    Store(to + lane * 4, PackFour(plain * inverse_rms));
    Store(to + kHeadDim + lane * 2, PackPair(rotated.x, rotated.y));
    from += kQueryDim;
    to += kMlaCellDim;
  }
}

int PaddedTokens(const PieceJob& job) {
  return RoundUp(job.end - job.begin, kTileKeys);
}

// An item is one of this rank's tokens of the piece.
__global__ void PackShareKernel(const __grid_constant__ MlaAttendParams p,
                                int slot, const __grid_constant__ PieceJob job,
                                Bf16* out) {
  AwaitPreviousKernel();
  const KvPool& cache = p.cache;
  const int position =
      job.begin + Item() * cache.share.ranks + cache.share.rank;
  if (position >= job.end) return;
  const int place = cache.share.Place(p.batch.page_table.Cell(slot, position));
  const Bf16* from = AsBf16(cache.data) + cache.Offset(p.layer, place);
  for (int i = Lane() * 8; i < cache.width; i += kWarpSize * 8)
    Store(out + Item() * cache.width + i, Load<uint4>(from + i));
}

// Returns `p` with a cache that holds just the piece: a layer for each rank.
MlaAttendParams GatherShares(Queue& queue, GpuCollective& collective,
                             MlaAttendParams p, int slot, const PieceJob& job,
                             const PromptScratch& scratch) {
  const int cells = PaddedTokens(job) / p.cache.share.ranks;
  queue.Launch(PackShareKernel, WarpPerItem(cells), p, slot, job,
               scratch.own_cells);
  collective.AllGather(scratch.own_cells, scratch.all_cells,
                       sizeof(Bf16) * cells * p.cache.width);
  p.cache.data = reinterpret_cast<Real*>(scratch.all_cells);
  p.cache.layers = p.cache.share.ranks;
  p.cache.cells = cells;
  return p;
}

// An item is a token of the piece, or of its padding. A cache that is dealt out
// has been through GatherShares.
__global__ void GatherKernel(const __grid_constant__ MlaAttendParams p,
                             int slot, const __grid_constant__ PieceJob job) {
  AwaitPreviousKernel();
  const int position = job.begin + Item();
  for (int column = Lane() * 8; column < kMlaCellDim; column += kWarpSize * 8) {
    uint4 values = {};
    if (position < job.end && p.cache.share.is_dealt()) {
      const int ranks = p.cache.share.ranks;
      values = LoadMlaValues(p.cache, Item() % ranks, Item() / ranks, column);
    } else if (position < job.end) {
      const int cell = p.batch.page_table.Cell(slot, position);
      values = LoadMlaValues(p.cache, p.layer, cell, column);
    }
    Store(column < kLatentDim ? job.piece.latents + Item() * kLatentDim + column
                              : job.piece.rotated[Item()] + column - kLatentDim,
          values);
  }
}

void Expand(Queue& queue, const Blas& blas, const MlaAttendParams& p, int slot,
            const PieceJob& job) {
  const Piece& piece = job.piece;
  const int tokens = PaddedTokens(job);
  queue.Launch(GatherKernel, WarpPerItem(tokens), p, slot, job);
  const auto project = [&](Matrix up, cublasOperation_t order, HeadLine* out) {
    constexpr int64_t kPitch = sizeof(HeadLine) / sizeof(Bf16);
    const float one = 1;
    const float zero = 0;
    const cublasStatus_t status = cublasGemmStridedBatchedEx(
        blas.handle, order, CUBLAS_OP_N, kHeadDim, tokens, kLatentDim, &one,
        up.data, CUDA_R_16BF, order == CUBLAS_OP_N ? kHeadDim : kLatentDim,
        int64_t{kLatentDim} * kHeadDim, piece.latents, CUDA_R_16BF, kLatentDim,
        /*strideB=*/0, &zero, out, CUDA_R_16BF, kPitch, kPitch * piece.capacity,
        p.heads, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS) queue.Note(cudaErrorLaunchFailure);
  };
  project(p.key_up, CUBLAS_OP_N, piece.keys);
  project(p.value_up, CUBLAS_OP_T, piece.values);
}

// An item is one head of a row.
__global__ void MergeSplitsKernel(RunningSums sums, int splits, int items,
                                  Bf16* out) {
  AwaitPreviousKernel();
  if (Item() >= items) return;
  const int column = Lane() * 4;
  float largest = -INFINITY;
  for (int i = Item(); i < splits * items; i += items)
    largest = fmaxf(largest, sums.states[i].max);
  float total = 0;
  float4 value = {};
#pragma unroll 4
  for (int i = Item(); i < splits * items; i += items) {
    const float weight = exp2f(sums.states[i].max - largest);
    total += sums.states[i].sum * weight;
    value = value +
            Load<float4>(sums.values + int64_t{i} * kHeadDim + column) * weight;
  }
  Store(out + int64_t{Item()} * kHeadDim + column,
        PackFour(value * __fdividef(1, total)));
}

void AttendChunk(Queue& queue, const Blas& blas, GpuCollective* collective,
                 const MlaAttendParams& p, const Chunk& chunk,
                 int64_t first_row, const PromptScratch& scratch) {
  const int end = chunk.position + chunk.tokens;
  const int pieces = CeilDiv(end, scratch.piece.capacity);
  const int length = RoundUp(CeilDiv(end, pieces), kTileKeys);
  PieceJob job = {
      .queries = AsBf16(p.queries) + first_row * p.heads * kMlaCellDim,
      .rows = chunk.tokens,
      .heads = p.heads,
      .position = chunk.position,
      .scale = p.scale * kLog2E,
      .piece = scratch.piece,
      .end = std::min(length, end),
      .sums = scratch.sums};
  job.splits = ChooseSplits(job, queue.gpu());
  for (; job.begin < end; job.begin += length) {
    job.end = std::min(job.begin + length, end);
    Expand(queue, blas,
           p.cache.share.is_dealt()
               ? GatherShares(queue, *collective, p, chunk.slot, job, scratch)
               : p,
           chunk.slot, job);
    AttendPiece(queue, job);
  }
  const int items = job.rows * p.heads;
  queue.Launch(MergeSplitsKernel, WarpPerItem(items), job.sums, job.splits,
               items, AsBf16(p.out) + first_row * p.heads * kHeadDim);
}

}  // namespace

Batch AbsorbedPart(const Batch& batch) {
  Batch part = batch;
  if (batch.size <= kSameBitsRows) return part;
  while (part.chunk_count > 0 &&
         IsQuickerExpanded(part.chunks[part.chunk_count - 1]))
    part.size -= part.chunks[--part.chunk_count].tokens;
  return part;
}

PromptScratch PromptScratch::Take(Arena& arena, const OpLimits& limits) {
  if (limits.rows <= kSameBitsRows) return {};
  const int most = kScratchTokenHeads / std::max(limits.heads, 8);
  const int tokens = RoundUp(std::min(most, limits.context), kTileKeys);
  const int rows = std::max(most, limits.rows);
  const size_t heads = limits.heads;
  const size_t dealt = limits.kv_ranks > 1 ? size_t{kMlaCellDim} * tokens : 0;
  return {{.capacity = tokens,
           .latents = arena.Take<Bf16>(size_t{kLatentDim} * tokens),
           .rotated = arena.Take<RopeLine>(tokens),
           .keys = arena.Take<HeadLine>(heads * tokens),
           .values = arena.Take<HeadLine>(heads * tokens)},
          {.capacity = rows,
           .values = arena.Take<float>(heads * rows * kHeadDim),
           .states = arena.Take<SoftmaxState>(heads * rows)},
          arena.Take<Bf16>(dealt / limits.kv_ranks),
          arena.Take<Bf16>(dealt)};
}

void CacheAndRotate(Queue& queue, const MlaProjectParams& params,
                    const MlaProjections& projections, int first_row) {
  const int64_t heads = int64_t{first_row} * params.weights.heads;
  const MlaProjections in = {
      projections.down + int64_t{first_row} * params.weights.down.rows,
      projections.squares + first_row * (params.weights.query_rank() / 4),
      projections.queries + heads * kQueryDim};
  MlaProjectParams rest = params;
  rest.batch.rows += first_row;
  rest.batch.size -= first_row;
  rest.queries =
      reinterpret_cast<Real*>(AsBf16(params.queries) + heads * kMlaCellDim);
  queue.Launch(RotateQueriesKernel, WarpPerItem(rest.batch.size), rest, in);
  rest.weights.heads = 0;  // Nothing is absorbed.
  AbsorbAndCache(queue, rest, in);
}

void AttendExpanded(Queue& queue, const Blas& blas, GpuCollective* collective,
                    const MlaAttendParams& params, const Batch& absorbed,
                    const PromptScratch& scratch) {
  int row = absorbed.size;
  for (int i = absorbed.chunk_count; i < params.batch.chunk_count; ++i) {
    const Chunk& chunk = params.batch.chunks[i];
    AttendChunk(queue, blas, collective, params, chunk, row, scratch);
    row += chunk.tokens;
  }
}

}  // namespace kdtree::cuda
