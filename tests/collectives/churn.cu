#include "kernels/cuda/math.cuh"
#include "kernels/noise.h"
#include "tests/collectives/churn.h"

namespace kdtree::cuda {
namespace {

constexpr int kBlocks = 8;
constexpr int kThreads = 512;

// Each rank's term is one nibble of the same random word.
__device__ float Term(uint32_t word, int rank) { return word >> 4 * rank & 15; }

__device__ int CountWrong(const ChurnParams& p, uint32_t word, int index) {
  const bool gathered = p.last.kind == ChurnRound::Kind::kGather;
  const int count = p.last.rows * p.last.width;
  int wrong = 0;
  float sum = 0;
  for (int rank = 0; rank < kChurnRanks; ++rank) {
    sum += Term(word, rank);
    if (!gathered) continue;
    wrong +=
        p.gathered[rank * count + index].bits != Narrow(Term(word, rank)).bits;
  }
  return gathered ? wrong : p.sums[index] != sum;
}

__global__ void __launch_bounds__(kThreads) ChurnKernel(ChurnParams p) {
  AwaitPreviousKernel();
  const uint64_t seed = p.tally->replays << 32 | p.index;
  const int first = blockIdx.x * kThreads + threadIdx.x;
  constexpr int kStep = kBlocks * kThreads;

  int checked = 0;
  int wrong = 0;
  for (int i = first; i < p.last.rows * p.last.width; i += kStep) {
    wrong += CountWrong(p, RandomBits(seed - 1, i), i);
    ++checked;
  }
  checked = __reduce_add_sync(kAllLanes, checked);
  if (Lane() == 0) atomicAdd(&p.tally->checked, checked);
  if (wrong > 0) atomicAdd(&p.tally->wrong, wrong);

  for (int i = first; i < p.next.rows * p.next.width; i += kStep) {
    p.terms[i] = Narrow(Term(RandomBits(seed, i), p.rank));
  }

  // Up to half a microsecond, and rarely the length of several rounds.
  const uint32_t dice = RandomBits(~seed, p.rank);
  const uint64_t delay = dice % 512 << (dice >> 24 == 0 ? 7 : 0);
  const uint64_t start = Nanoseconds();
  while (first == 0 && Nanoseconds() - start < delay) {
  }
}

__global__ void CountReplayKernel(ChurnTally* tally) {
  AwaitPreviousKernel();
  ++tally->replays;
}

}  // namespace

void Churn(Queue& queue, const ChurnParams& params) {
  queue.Launch(ChurnKernel, {.blocks = dim3(kBlocks), .threads = kThreads},
               params);
}

void CountReplay(Queue& queue, ChurnTally* tally) {
  queue.Launch(CountReplayKernel, {.blocks = dim3(1), .threads = 1}, tally);
}

}  // namespace kdtree::cuda
