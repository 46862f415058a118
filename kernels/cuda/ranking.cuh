// Ranking the tokens that one block holds in its registers. Every thread of the
// block calls each function here, and a list comes back one entry per thread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/math.cuh"

namespace kdtree::cuda {

inline constexpr int kRankingThreads = 512;
inline constexpr int kRankingWarps = kRankingThreads / kWarpSize;
inline constexpr int kTokensPerThread = 8;
inline constexpr int kMaxListLength = 64;

// A token and its logit, in an integer that is larger the higher it ranks.
using TokenKey = uint64_t;
inline constexpr TokenKey kNoToken = 0;  // Below every token.

// NaN ranks as minus infinity, and the two zeros as one.
__device__ __forceinline__ TokenKey MakeKey(float logit, int token) {
  return TokenKey{SortKey(fmaxf(logit, -INFINITY) + 0.0F)} << 32 |
         ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ int TokenOf(TokenKey key) {
  return static_cast<int>(~static_cast<uint32_t>(key));
}

__device__ __forceinline__ float LogitOf(TokenKey key) {
  return FromSortKey(static_cast<uint32_t>(key >> 32));
}

// The probability of a token relative to that of `best`, even if both logits
// are infinite.
__device__ __forceinline__ float RelativeMass(TokenKey key, TokenKey best,
                                              float inverse_temperature = 1) {
  if (key == kNoToken) return 0;
  if (LogitOf(key) == LogitOf(best)) return 1;
  return __expf((LogitOf(key) - LogitOf(best)) * inverse_temperature);
}

struct HeldTokens {
  TokenKey keys[kTokensPerThread];
};

// What these functions work in. It must start the block's shared memory.
struct RankingSpace {
  alignas(16) std::byte by_warp[kRankingWarps * 16];
  int finalist_count;
  TokenKey finalists[kMaxListLength * kTokensPerThread];
  TokenKey sorted[kMaxListLength];
};

// Gives every thread the same bits. T{} must be the reduction's identity.
template <typename T, typename WarpReduce>
__device__ __forceinline__ T BlockReduce(T value, WarpReduce warp_reduce) {
  static_assert(kRankingWarps * sizeof(T) <= sizeof(RankingSpace::by_warp));
  auto* by_warp = reinterpret_cast<T*>(SharedMemory<RankingSpace>()->by_warp);
  const int lane = Lane();
  value = warp_reduce(value);
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < kRankingWarps ? by_warp[lane] : T{};
  __syncthreads();
  return warp_reduce(value);
}

__device__ __forceinline__ TokenKey WarpMaxKey(TokenKey key) {
  const auto high = static_cast<uint32_t>(key >> 32);
  const uint32_t best = __reduce_max_sync(kAllLanes, high);
  const uint32_t low = high == best ? static_cast<uint32_t>(key) : 0;
  return TokenKey{best} << 32 | __reduce_max_sync(kAllLanes, low);
}

__device__ __forceinline__ TokenKey BlockMaxKey(TokenKey key) {
  return BlockReduce(key, [](TokenKey each) { return WarpMaxKey(each); });
}

__device__ __forceinline__ float BlockTotal(float value) {
  return BlockReduce(value, [](float each) { return WarpSum(each); });
}

struct TopTokens {
  TokenKey mine = kNoToken;  // Thread i has the token of rank i.
  TokenKey best = kNoToken;
};

// A bar that exactly `count` threads' keys reach, found bit by bit; kNoToken if
// fewer threads have a token.
__device__ __forceinline__ TokenKey BarReachedBy(int count, TokenKey key) {
  TokenKey bar = kNoToken;
  for (TokenKey bit = TokenKey{1} << 63; bit != 0; bit >>= 1) {
    const int reached = __syncthreads_count(key >= (bar | bit));
    if (reached >= count) bar |= bit;
    if (reached == count) break;
  }
  return bar;
}

// The best `count` tokens, in a time that hardly depends on `count`. They all
// reach the bar that as many threads reach, and few others do; each of those
// finalists finds its rank by counting. REQUIRES: 1 <= count <= kMaxListLength.
__device__ __forceinline__ TopTokens SelectTop(const HeldTokens& tokens,
                                               int count) {
  const int thread = threadIdx.x;
  TokenKey best = kNoToken;
#pragma unroll
  for (const TokenKey key : tokens.keys) best = std::max(best, key);
  if (count == 1) {
    best = BlockMaxKey(best);
    return {.mine = thread == 0 ? best : kNoToken, .best = best};
  }

  RankingSpace& space = *SharedMemory<RankingSpace>();
  if (thread == 0) space.finalist_count = 0;
  const TokenKey bar = BarReachedBy(count, best);
#pragma unroll
  for (const TokenKey key : tokens.keys) {
    if (key == kNoToken || key < bar) continue;
    space.finalists[atomicAdd(&space.finalist_count, 1)] = key;
  }
  __syncthreads();

  static_assert(kMaxListLength * kTokensPerThread <= kRankingThreads);
  const int finalists = space.finalist_count;
  if (thread < finalists) {
    const TokenKey key = space.finalists[thread];
    int rank = 0;
    for (int i = 0; i < finalists; ++i) rank += space.finalists[i] > key;
    if (rank < count) space.sorted[rank] = key;
  }
  __syncthreads();
  return {.mine = thread < std::min(count, finalists) ? space.sorted[thread]
                                                      : kNoToken,
          .best = space.sorted[0]};
}

}  // namespace kdtree::cuda
