// The best tokens of each slice, then the best of those. There is a row for
// each depth of each stream.
#include "kernels/arena.h"
#include "kernels/cuda/math.cuh"
#include "kernels/cuda/ranking.cuh"
#include "kernels/cuda/sample.h"
#include "kernels/cuda/slices.cuh"
#include "kernels/weigh.h"

namespace kdtree::cuda {
namespace {

__device__ int StreamIndex() { return blockIdx.x / kMaxTreeDepth; }
__device__ int Depth() { return blockIdx.x % kMaxTreeDepth + 1; }

// 0 for a stream that does not draft.
__device__ int Width(const Streams& streams) {
  if (StreamIndex() >= *streams.count) return 0;
  return streams.items[StreamIndex()].listed();
}

__device__ SharedNoise NoiseOf(const TopCandidatesParams& params) {
  return {params.streams.items[StreamIndex()], params.cursors, Depth()};
}

__global__ void __launch_bounds__(kRankingThreads)
    SummarizeKernel(TopCandidatesParams params, CandidateSummaries summaries) {
  AwaitPreviousKernel();
  const int width = Width(params.streams);
  if (width == 0) return;
  HeldTokens tokens =
      LoadSlice(params.logits, StreamIndex() * kBlockSize + Depth());
  if (const SharedNoise noise = NoiseOf(params); !noise.silent()) {
#pragma unroll
    for (TokenKey& key : tokens.keys) {
      if (key == kNoToken) continue;
      key = MakeKey(LogitOf(key) + noise(TokenOf(key)), TokenOf(key));
    }
  }
  Summarize(tokens, width, summaries.mine());
}

__global__ void __launch_bounds__(kRankingThreads)
    MergeKernel(TopCandidatesParams params, CandidateSummaries summaries) {
  const int width = Width(params.streams);
  AwaitPreviousKernel();
  if (width == 0) return;
  const SharedNoise noise = NoiseOf(params);
  const Distribution row = MergeSummaries(summaries, width);
  if (threadIdx.x >= width) return;
  const auto [token, logprob] = row.Scored(row.top.mine);
  params.candidates[StreamIndex()].at[Depth() - 1][threadIdx.x] = {
      token, logprob - noise(token)};
}

}  // namespace

void TopCandidates(Queue& queue, GpuCollective* collective, std::byte* scratch,
                   const TopCandidatesParams& params) {
  const Slicing slicing =
      Slicing::Of(params.streams.capacity * kMaxTreeDepth, params.logits.tokens,
                  RanksOf(collective));
  Arena arena(scratch);
  const CandidateSummaries summaries(slicing, arena);
  queue.Launch(SummarizeKernel, slicing.BlockPerSlice(), params, summaries);
  summaries.Gather(collective);
  queue.Launch(MergeKernel, slicing.BlockPerRow(), params, summaries);
}

}  // namespace kdtree::cuda
