// Exact truncated sampling, with no sort and no row of logits moved.
//
// A token's score is logit / temperature + noise. The allowed tokens are a
// prefix of the ranking, so the winner is a contender: a token that none ranked
// above it outscores. A vocabulary of V has about ln V of those, or fewer.
//
//   1. Each slice finds its own contenders.
//   2. Each merges them into the row's, and tallies its tokens above each.
//   3. The tallies say which are allowed. Of those, the least logit wins.
//
// Without truncation only the best score contends and nothing is tallied. A
// greedy row draws no noise. Contenders and tallies are of the adjusted logits,
// and log-probabilities of the model's own.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/adjust.h"
#include "kernels/arena.h"
#include "kernels/cuda/math.cuh"
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sample.h"
#include "kernels/cuda/slices.cuh"
#include "kernels/noise.h"

namespace kdtree::cuda {
namespace {

// Flat logits have the most, and even 163,840 of those pass this less than once
// in 10^14 draws. Then some are dropped, but never the top-ranked token.
constexpr int kMaxContenders = 48;
static_assert(kMaxContenders <= kMaxListLength);

// By rising logit, and so by falling score; then kNoToken.
using Contenders = TokenKey[kMaxContenders];

struct SampleSummary : Summary<kMaxTopTokens> {
  Contenders contenders;
  float own_logits[kMaxContenders];  // Only for an adjusted row.
};

// Masses are at the row's temperature, relative to its top-ranked token.
struct Share {
  int32_t tokens;
  float mass;
};

struct alignas(16) Tally {
  Share above[kMaxContenders];
  float mass;  // Of the whole slice.
};

struct Scratch {
  Scratch(const Slicing& slicing, Arena& arena)
      : summaries(slicing, arena),
        tallies(slicing, arena),
        contenders(arena.Take<Contenders>(slicing.rows)) {}

  SliceRecords<SampleSummary> summaries;
  SliceRecords<Tally> tallies;
  Contenders* contenders;  // By row.
};

// What the block's row asks for.
struct Draw {
  bool padding = true;
  bool adjusted = false;
  int position = 0;
  int top_logprobs = 0;
  Sampling sampling;

  // Whether any but the model's likeliest token could win.
  __device__ bool contested() const {
    return !padding && (adjusted || !IsGreedy(sampling));
  }
  __device__ bool truncated() const {
    return !IsGreedy(sampling) &&
           (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0);
  }
  __device__ int top_count() const { return std::max(top_logprobs, 1); }
};

__device__ Draw LoadDraw(const SampleParams& params) {
  const Row& row = params.batch.rows[blockIdx.x];
  if (row.is_padding()) return {};
  const Stream& stream = params.streams.items[row.stream];
  return {.padding = false,
          .adjusted = IsAdjusted(params, stream),
          .position = row.position + 1,
          .top_logprobs = stream.top_logprobs,
          .sampling = stream.sampling};
}

__device__ __forceinline__ HeldTokens Adjusted(HeldTokens tokens,
                                               const SampleParams& params,
                                               const Draw& draw) {
  if (!draw.adjusted) return tokens;
  const Adjuster adjust(params, blockIdx.x);
#pragma unroll
  for (TokenKey& key : tokens.keys) {
    if (key == kNoToken) continue;
    key = MakeKey(adjust(TokenOf(key), LogitOf(key)), TokenOf(key));
  }
  return tokens;
}

struct Bid {
  TokenKey score = kNoToken;  // A key with the score in place of the logit.
  TokenKey key = kNoToken;
};

__device__ Bid BlockMaxBid(Bid bid) {
  return BlockReduce(bid, [](Bid each) {
    const TokenKey best = WarpMaxKey(each.score);
    return Bid{best, WarpMaxKey(each.score == best ? each.key : kNoToken)};
  });
}

__device__ __forceinline__ Bid MakeBid(TokenKey key, const Draw& draw) {
  if (key == kNoToken || IsGreedy(draw.sampling)) return {key, key};
  const float score = LogitOf(key) / draw.sampling.temperature +
                      Gumbel(draw.sampling.seed, draw.position, TokenOf(key));
  return {.score = MakeKey(score, TokenOf(key)), .key = key};
}

// Takes the best score, then the best among the tokens ranked above it, and so
// on up to the top-ranked token. Thread i gets contender i.
__device__ __forceinline__ TokenKey SelectContenders(const HeldTokens& tokens,
                                                     const Draw& draw) {
  Bid bids[kTokensPerThread];
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    bids[i] = MakeBid(tokens.keys[i], draw);
  }
  const auto best_above = [&](TokenKey limit) {
    Bid best;
#pragma unroll
    for (const Bid& bid : bids) {
      if (bid.key > limit && bid.score > best.score) best = bid;
    }
    return best;
  };

  TokenKey mine = kNoToken;
  Bid offered = best_above(kNoToken);
  for (int i = 0; i == 0 || draw.truncated(); ++i) {
    const TokenKey taken = BlockMaxBid(offered).key;
    if (taken == kNoToken) break;
    if (threadIdx.x == std::min(i, kMaxContenders - 1)) mine = taken;
    if (offered.key != kNoToken && offered.key <= taken) {
      offered = best_above(taken);
    }
  }
  return mine;
}

__global__ void __launch_bounds__(kRankingThreads)
    SummarizeKernel(SampleParams params, Scratch scratch) {
  AwaitPreviousKernel();
  const HeldTokens tokens = LoadSlice(params.logits, blockIdx.x);
  const Draw draw = LoadDraw(params);
  if (draw.padding) return;
  SampleSummary& summary = scratch.summaries.mine();
  Summarize(tokens, draw.top_count(), summary);
  if (!draw.contested()) return;
  const TokenKey contender =
      SelectContenders(Adjusted(tokens, params, draw), draw);
  if (threadIdx.x >= kMaxContenders) return;
  summary.contenders[threadIdx.x] = contender;
  if (!draw.adjusted || contender == kNoToken) return;
  const Logits& logits = params.logits;
  summary.own_logits[threadIdx.x] =
      logits.data[int64_t{blockIdx.x} * logits.tokens + TokenOf(contender) -
                  logits.first_token];
}

struct TallyShared {
  RankingSpace ranking;
  Contenders contenders;
  Share by_warp[kRankingWarps][kMaxContenders];
};

// Thread i passes contender i.
__device__ __forceinline__ void TallySlice(const HeldTokens& tokens,
                                           TokenKey contender,
                                           float temperature, Tally& tally) {
  TallyShared& shared = *SharedMemory<TallyShared>();
  if (threadIdx.x < kMaxContenders) shared.contenders[threadIdx.x] = contender;
  const TokenKey best = BlockMaxKey(contender);

  float masses[kTokensPerThread];
  float total = 0;
#pragma unroll
  for (int i = 0; i < kTokensPerThread; ++i) {
    masses[i] = RelativeMass(tokens.keys[i], best, 1 / temperature);
    total += masses[i];
  }
  for (int c = 0; c < kMaxContenders && shared.contenders[c] != kNoToken; ++c) {
    Share above = {};
#pragma unroll
    for (int i = 0; i < kTokensPerThread; ++i) {
      if (tokens.keys[i] <= shared.contenders[c]) continue;
      ++above.tokens;
      above.mass += masses[i];
    }
    above = {__reduce_add_sync(kAllLanes, above.tokens), WarpSum(above.mass)};
    if (Lane() == 0) {
      shared.by_warp[threadIdx.x / kWarpSize][c] = above;
    }
  }
  total = BlockTotal(total);  // Its barrier also publishes by_warp.

  if (threadIdx.x == 0) tally.mass = total;
  if (contender == kNoToken) return;
  Share above = {};
  for (const auto& warp : shared.by_warp) {
    above.tokens += warp[threadIdx.x].tokens;
    above.mass += warp[threadIdx.x].mass;
  }
  tally.above[threadIdx.x] = above;
}

__global__ void __launch_bounds__(kRankingThreads)
    TallyKernel(SampleParams params, Scratch scratch) {
  const Draw draw = LoadDraw(params);
  AwaitPreviousKernel();
  if (!draw.contested() || (!draw.truncated() && blockIdx.y > 0)) return;

  const TokenKey contender = MergeLists(
      scratch.summaries.size(), kMaxContenders,
      [&](int slice) { return scratch.summaries[slice].contenders; },
      [&](const HeldTokens& tokens) { return SelectContenders(tokens, draw); });
  if (blockIdx.y == 0 && threadIdx.x < kMaxContenders) {
    scratch.contenders[blockIdx.x][threadIdx.x] = contender;
  }
  if (!draw.truncated()) return;
  TallySlice(Adjusted(LoadSlice(params.logits, blockIdx.x), params, draw),
             contender, draw.sampling.temperature, scratch.tallies.mine());
}

__device__ bool IsAllowed(int contender, const SliceRecords<Tally>& tallies,
                          const Sampling& sampling) {
  Share above = {};
  float total = 0;
#pragma unroll 8
  for (int slice = 0; slice < tallies.size(); ++slice) {
    const Tally& tally = tallies[slice];
    above.tokens += tally.above[contender].tokens;
    above.mass += tally.above[contender].mass;
    total += tally.mass;
  }
  return (sampling.top_k == 0 || above.tokens < sampling.top_k) &&
         (sampling.top_p == 1 || above.mass < sampling.top_p * total);
}

// The allowed contender with the least logit. The largest is always allowed.
__device__ TokenKey Winner(const Scratch& scratch, const Draw& draw) {
  const Contenders& contenders = scratch.contenders[blockIdx.x];
  if (!draw.truncated()) return contenders[0];
  const Sampling& sampling = draw.sampling;
  const TokenKey mine =
      threadIdx.x < kMaxContenders ? contenders[threadIdx.x] : kNoToken;
  const TokenKey first = BlockMaxKey(mine);
  const bool allowed =
      mine != kNoToken &&
      RelativeMass(mine, first, 1 / sampling.temperature) >= sampling.min_p &&
      IsAllowed(threadIdx.x, scratch.tallies, sampling);
  return ~BlockMaxKey(~(allowed ? mine : first));
}

// A contender, with the logit that the model gave it.
__device__ TokenKey Unadjusted(TokenKey contender,
                               const SliceRecords<SampleSummary>& summaries) {
  TokenKey own = kNoToken;
  for (int i = threadIdx.x; i < summaries.size() * kMaxContenders;
       i += kRankingThreads) {
    const SampleSummary& summary = summaries[i / kMaxContenders];
    if (summary.contenders[i % kMaxContenders] != contender) continue;
    own = MakeKey(summary.own_logits[i % kMaxContenders], TokenOf(contender));
  }
  return BlockMaxKey(own);
}

__global__ void __launch_bounds__(kRankingThreads)
    ChooseKernel(SampleParams params, Scratch scratch) {
  // The summaries are two kernels old, so merging them overlaps the tally.
  const Draw draw = LoadDraw(params);
  Distribution row;
  if (!draw.padding) row = MergeSummaries(scratch.summaries, draw.top_count());
  AwaitPreviousKernel();
  if (draw.padding) return;

  TokenKey chosen = draw.contested() ? Winner(scratch, draw) : row.top.best;
  if (draw.adjusted) chosen = Unadjusted(chosen, scratch.summaries);
  Choice& choice = params.choices[blockIdx.x];
  if (threadIdx.x == 0) choice.chosen = row.Scored(chosen);
  if (threadIdx.x < draw.top_logprobs) {
    choice.top[threadIdx.x] = row.Scored(row.top.mine);
  }
}

}  // namespace

size_t SampleScratchBytes(const OpLimits& limits, int ranks) {
  Arena sample;
  Scratch(Slicing::Of(limits.tree_rows, limits.vocabulary, ranks), sample);
  Arena candidates;
  CandidateSummaries(
      Slicing::Of(limits.streams * kMaxTreeDepth, limits.vocabulary, ranks),
      candidates);
  return std::max(sample.used(), candidates.used());
}

void Sample(Queue& queue, GpuCollective* collective, std::byte* scratch,
            const SampleParams& params) {
  if (params.batch.tree_rows == 0) return;
  const Slicing slicing = Slicing::Of(
      params.batch.tree_rows, params.logits.tokens, RanksOf(collective));
  Arena arena(scratch);
  const Scratch parts(slicing, arena);
  queue.Launch(SummarizeKernel, slicing.BlockPerSlice(), params, parts);
  parts.summaries.Gather(collective);
  queue.Launch(TallyKernel, slicing.BlockPerSlice(sizeof(TallyShared)), params,
               parts);
  parts.tallies.Gather(collective);
  queue.Launch(ChooseKernel, slicing.BlockPerRow(), params, parts);
}

}  // namespace kdtree::cuda
