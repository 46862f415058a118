// One block accepts a stream's path. The walk is a chain of dependent loads, so
// the block first brings all that it could touch into shared memory.
#include <cstdint>

#include "kernels/adjust.h"
#include "kernels/cuda/math.cuh"
#include "kernels/cuda/tree.h"
#include "kernels/tree.h"

namespace kdtree::cuda {
namespace {

// Each thread emits one of the scored tokens that make up the choices.
constexpr int kChoiceEntries = sizeof(Choice) / sizeof(ScoredToken);
constexpr int kThreads = RoundUp(kBlockSize * kChoiceEntries, 32);
static_assert(kThreads >= kMaxTreeRows);

struct Shared {
  Tree tree;  // Only what the walk reads.
  int32_t chosen[kMaxTreeRows];
  Acceptance acceptance;
};

__global__ void __launch_bounds__(kThreads)
    AcceptTreesKernel(AcceptTreesParams params) {
  Shared& shared = *SharedMemory<Shared>();
  const int stream = blockIdx.x;
  const int thread = threadIdx.x;
  AwaitPreviousKernel();
  if (stream >= *params.streams.count) return;

  const Tree& tree = params.trees[stream];
  const int actual = tree.actual;
  const Choice* choices = params.choices + params.first_rows[stream];
  Cursor& cursor = params.cursors[params.streams.items[stream].slot];
  const int root_position = thread == 0 ? cursor.position : 0;
  if (thread < kMaxTreeRows && (thread == 0 || thread < actual)) {
    shared.tree.token[thread] = tree.token[thread];
    shared.tree.next_token[thread] = tree.next_token[thread];
    shared.tree.next_sibling[thread] = tree.next_sibling[thread];
    shared.chosen[thread] = choices[thread].chosen.token;
  }
  __syncthreads();

  Acceptance& acceptance = shared.acceptance;
  if (thread == 0) {
    shared.tree.actual = actual;
    WalkTree(
        shared.tree, [&](int row) { return shared.chosen[row]; }, acceptance);
    params.acceptances[stream] = acceptance;
    cursor = {.position = root_position + acceptance.commit_len,
              .token = acceptance.bonus};
  }
  __syncthreads();

  if (thread == kThreads - 1) {
    CountEmitted(params.streams.items[stream], acceptance, params.states);
  }
  const int depth = thread / kChoiceEntries;
  const int entry = thread % kChoiceEntries;
  if (depth >= acceptance.commit_len) return;
  const Choice& from = choices[AcceptedRow(acceptance, depth)];
  Choice& to = params.emitted[stream * kBlockSize + depth];
  (entry == 0 ? to.chosen : to.top[entry - 1]) =
      entry == 0 ? from.chosen : from.top[entry - 1];
}

}  // namespace

void AcceptTrees(Queue& queue, const AcceptTreesParams& params) {
  queue.Launch(AcceptTreesKernel,
               {.blocks = dim3(params.streams.capacity),
                .threads = kThreads,
                .shared_bytes = sizeof(Shared)},
               params);
}

}  // namespace kdtree::cuda
