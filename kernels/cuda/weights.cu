#include <algorithm>

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/settle.h"
#include "kernels/cuda/weights.h"
#include "kernels/random_weights.h"

namespace kdtree::cuda {
namespace {

// A block packs one panel, and a warp one of its groups.
template <typename Decoder>
__global__ void PackExpertsKernel(PackExpertsParams p) {
  AwaitPreviousKernel();
  const ExpertShape shape = {p.bank.hidden, p.bank.width, Decoder::kFormat};
  const bool is_up = blockIdx.x < shape.up_panels();
  const int index = is_up ? blockIdx.x : blockIdx.x - shape.up_panels();
  const int strips = is_up ? shape.up_strips() : shape.down_strips();
  const int depth = is_up ? shape.up_depth() : shape.down_depth();
  const int lane = Lane();
  const int group = threadIdx.x / kWarpSize;
  const LaneRows rows = {
      .matrix = is_up ? p.experts.gate_up : p.experts.down,
      .first_row =
          (int64_t{blockIdx.y} * strips + index / depth) * kPanelFeatures +
          lane / 4 * 4,
      .column = index % depth * PanelColumns(Decoder::kFormat) +
                group * kGroupColumns + lane % 4 * 8};

  const int64_t expert = p.first + blockIdx.y;
  const int place = is_up
                        ? index
                        : shape.up_panels() +
                              PanelIndex<Decoder::kFormat, Half::kDown>(
                                  index / depth, index % depth, strips, depth);
  auto* panels = reinterpret_cast<Decoder::Panel*>(p.bank.data);
  Decoder::Pack(rows, panels[expert * shape.panels() + place], group);
  if (kHasGains<Decoder> && index == 0 && threadIdx.x == 0) {
    const int gain = rows.matrix.layout().gain;
    GainsOf(p.bank, is_up ? Half::kUp : Half::kDown)[expert] = {
        rows.Read<float>(0, gain), rows.Read<float>(1, gain)};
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
  const dim3 blocks(ShapeOf(params.bank).panels(), params.count);
  WithDecoder(params.bank.format, [&]<typename Decoder>(Decoder) {
    queue.Launch(PackExpertsKernel<Decoder>,
                 {.blocks = blocks, .threads = kGroupsOf<Decoder> * kWarpSize},
                 params);
  });
  Settle(queue);
}

void FillRandom(Queue& queue, const FillRandomParams& params) {
  const dim3 blocks(std::min<size_t>(CeilDiv<size_t>(params.count, 256),
                                     16 * queue.gpu().multiprocessors));
  queue.Launch(FillRandomKernel, {.blocks = blocks, .threads = 256}, params);
  Settle(queue);
}

}  // namespace kdtree::cuda
