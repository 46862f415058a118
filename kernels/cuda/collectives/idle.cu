#include "kernels/cuda/collectives/idle.h"
#include "kernels/cuda/ptx/order.cuh"

namespace kdtree::cuda {
namespace {

__global__ void IdleKernel(uint64_t nanoseconds) {
  StartNextKernel();
  AwaitPreviousKernel();
  const uint64_t start = Nanoseconds();
  while (threadIdx.x == 0 && Nanoseconds() - start < nanoseconds) {
  }
  __syncthreads();
}

}  // namespace

void Idle(Queue& queue, const Grid& grid, double microseconds) {
  if (microseconds <= 0) return;
  queue.Launch(IdleKernel, grid, static_cast<uint64_t>(microseconds * 1e3));
}

}  // namespace kdtree::cuda
