#include "kernels/cuda/ptx/order.cuh"
#include "kernels/cuda/settle.h"

namespace kdtree::cuda {
namespace {

__global__ void SettleKernel(int /*unused*/) { AwaitPreviousKernel(); }

}  // namespace

void Settle(Queue& queue) {
  queue.Launch(SettleKernel, {.blocks = dim3(1), .threads = 32}, 0);
}

}  // namespace kdtree::cuda
