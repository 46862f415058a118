// One block builds a stream's tree in shared memory. A warp weighs the
// candidates of each depth. The heap is serial, so one thread runs it.
#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/tree.h"
#include "kernels/tree.h"
#include "kernels/weigh.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = kMaxTreeDepth * kWarpSize;
static_assert(kThreads >= kMaxTreeRows && kPoolSize == kWarpSize);

constexpr int kPruneWarps = 16;

struct Shared {
  TreeWorkspace workspace;
  Tree tree;
  Candidates candidates;
  float scores[kMaxTreeDepth][kPoolSize];
};

// Brings one depth's candidates into shared memory. Its warp calls this.
__device__ __forceinline__ void StageDepth(const BuildTreesParams& params,
                                           const Stream& stream,
                                           int root_position, Shared& shared) {
  const int d = threadIdx.x / kWarpSize;
  const int lane = Lane();
  const int count = d < params.depths ? stream.listed() : 0;
  if (lane >= count) return;
  const ScoredToken* listed = params.candidates[blockIdx.x].at[d];
  const ScoredToken mine = listed[lane];
  if (params.records != nullptr)
    params.records[blockIdx.x].pool[d][lane] = mine;
  if (!stream.calibrated) {
    for (int i = lane; i < count; i += kWarpSize)
      shared.candidates.at[d][i] = listed[i];
    return;
  }
  const Calibration calibration = stream.calibration[d];
  shared.scores[d][lane] =
      Evidence::For(mine, root_position + d + 1, stream.sampling)
          .Score(calibration);
  __syncwarp();
  PlaceCandidate(shared.scores[d], lane, mine.token, calibration.coverage,
                 shared.candidates.at[d]);
}

__global__ void __launch_bounds__(kThreads)
    BuildTreesKernel(BuildTreesParams params) {
  Shared& shared = *SharedMemory<Shared>();
  const int index = blockIdx.x;
  const int thread = threadIdx.x;
  if (thread < kMaxTreeRows) ClearTreeRow(shared.tree, thread);
  AwaitPreviousKernel();
  if (index >= *params.streams.count) return;

  const Stream& stream = params.streams.items[index];
  const Stream shape = {.budget = stream.budget, .width = stream.width};
  const Cursor root = params.cursors[stream.slot];
  StageDepth(params, stream, root.position, shared);
  __syncthreads();

  if (thread == 0) {
    GrowTree(shape, root.token, shared.candidates, params.depths,
             shared.workspace, shared.tree);
  }
  __syncthreads();

  constexpr int kWords = sizeof(Tree) / sizeof(uint64_t);
  const auto* from = reinterpret_cast<const uint64_t*>(&shared.tree);
  auto* to = reinterpret_cast<uint64_t*>(&params.trees[index]);
  for (int i = thread; i < kWords; i += kThreads) to[i] = from[i];

  if (params.records == nullptr || thread >= shared.tree.actual) return;
  DraftRecord& record = params.records[index];
  if (thread == 0) {
    record.position = root.position;
    record.nodes = shared.tree.actual - 1;
  } else {
    record.weight[thread - 1] = RecordedWeight(shared.workspace.weight[thread]);
  }
}

// A block prunes one tree. A warp ranks a node, and its lanes share the
// streams.
__global__ void __launch_bounds__(kPruneWarps* kWarpSize)
    PruneTreesKernel(PruneTreesParams params) {
  const int stream = blockIdx.x;
  const int lane = Lane();
  const int streams = *params.streams.count;
  const Pruning pruning = *params.pruning;
  AwaitPreviousKernel();
  if (stream >= streams) return;
  if (pruning.nodes == INT32_MAX && pruning.min_weight == -INFINITY) return;

  const DraftRecord& record = params.records[stream];
  int kept = 0;
  for (int first = 0; first < record.nodes; first += kPruneWarps) {
    const int node = first + threadIdx.x / kWarpSize;
    const bool exists = node < record.nodes;
    int rank = 0;
    for (int other = lane; exists && other < streams; other += kWarpSize) {
      rank += NodesBefore(params.records, stream, node, other);
    }
    rank = __reduce_add_sync(kAllLanes, rank);
    kept += __syncthreads_count(exists && lane == 0 &&
                                Keeps(pruning, rank, record.weight[node]));
  }
  if (threadIdx.x == 0) params.trees[stream].actual = 1 + kept;
}

}  // namespace

void BuildTrees(Queue& queue, const BuildTreesParams& params) {
  queue.Launch(BuildTreesKernel,
               {.blocks = dim3(params.streams.capacity),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared)},
               params);
}

void PruneTrees(Queue& queue, const PruneTreesParams& params) {
  queue.Launch(PruneTreesKernel,
               {.blocks = dim3(params.streams.capacity),
                .threads = kPruneWarps * kWarpSize},
               params);
}

}  // namespace kdtree::cuda
