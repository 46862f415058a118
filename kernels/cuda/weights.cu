#include <algorithm>

#include "kernels/cuda/int4.cuh"
#include "kernels/cuda/settle.h"
#include "kernels/cuda/weights.h"
#include "kernels/random_weights.h"

namespace kdtree::cuda {
namespace {

__device__ uint32_t PairNibbles(uint32_t codes) {
  uint32_t paired = 0;
#pragma unroll
  for (int column = 0; column < 8; ++column) {
    paired |= (codes >> 4 * column & 15) << (column / 2 * 4 + column % 2 * 16);
  }
  return paired;
}

// A block packs one panel, and a warp one of its scale groups.
__global__ void PackExpertsKernel(PackExpertsParams p) {
  AwaitPreviousKernel();
  const ExpertShape shape = {p.bank.hidden, p.bank.width};
  const int expert = blockIdx.y;
  const bool is_up = blockIdx.x < shape.up_panels();
  const int index = is_up ? blockIdx.x : blockIdx.x - shape.up_panels();
  const int depth = is_up ? shape.up_depth() : shape.down_depth();
  const int rows = is_up ? 2 * shape.width : shape.hidden;
  const int columns = is_up ? shape.hidden : shape.width;
  const int lane = threadIdx.x % kWarpSize;
  const int group = threadIdx.x / kWarpSize;
  const int column =
      index % depth * kPanelColumns + group * kInt4Group + lane % 4 * 8;

  uint32_t codes[4] = {};
  uint32_t scales[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (column >= columns) break;
    const int feature = index / depth * kPanelFeatures + lane / 4 * 4 + i;
    const Matrix& from = is_up ? p.experts.gate_up : p.experts.down;
    const std::byte* row = from.row(int64_t{expert} * rows + feature);
    codes[i] = PairNibbles(Load<uint32_t>(row + column / 2));
    scales[i] = Load<uint16_t>(row + from.layout().scales +
                               column / kInt4Group * sizeof(Bf16));
  }
  const int place = is_up
                        ? index
                        : shape.up_panels() + PanelIndex<Half::kDown>(
                                                  index / depth, index % depth,
                                                  shape.down_strips(), depth);
  Int4Panel& panel = reinterpret_cast<Int4Panel*>(
      p.bank.data)[int64_t{p.first + expert} * shape.panels() + place];
  panel.codes[group][lane] = {codes[0], codes[1], codes[2], codes[3]};
  if (lane % 4 == 0) {
    panel.scales[lane / 4][group] = {scales[0] | scales[1] << 16,
                                     scales[2] | scales[3] << 16};
  }
}

__global__ void FillRandomKernel(FillRandomParams p) {
  AwaitPreviousKernel();
  const size_t stride = size_t{gridDim.x} * blockDim.x;
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < p.count;
       i += stride) {
    if (p.kind == FillRandomParams::Kind::kBits) {
      static_cast<uint32_t*>(p.out)[i] = RandomBits(p.seed, i);
    } else if (p.kind == FillRandomParams::Kind::kRows) {
      static_cast<uint32_t*>(p.out)[i] = RandomRowWord(p, i);
    } else {
      static_cast<Bf16*>(p.out)[i] =
          Narrow(fmaf(p.radius, RandomUniform(p.seed, i), p.center));
    }
  }
}

}  // namespace

void PackExperts(Queue& queue, const PackExpertsParams& params) {
  const dim3 blocks(ExpertShape{params.bank.hidden, params.bank.width}.panels(),
                    params.count);
  queue.Launch(PackExpertsKernel,
               {.blocks = blocks, .threads = kPanelGroups * kWarpSize}, params);
  Settle(queue);
}

void FillRandom(Queue& queue, const FillRandomParams& params) {
  const dim3 blocks(std::min<size_t>(CeilDiv<size_t>(params.count, 256),
                                     16 * queue.gpu().multiprocessors));
  queue.Launch(FillRandomKernel, {.blocks = blocks, .threads = 256}, params);
  Settle(queue);
}

}  // namespace kdtree::cuda
