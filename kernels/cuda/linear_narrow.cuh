// The dense product for up to eight rows, where latency is all that is left
// once the weights have been read.
//
// A warp sums one slice of a few features through a ring of its own, which it
// fills before the previous kernel ends. A block holds all the slices of its
// features, so it meets only one barrier.
#pragma once

#include <algorithm>

#include "kernels/cuda/linear_tile.cuh"

namespace kdtree::cuda {

// The features and rows are a warp's: 8 or 16, and 2 or 8. Its first kHeld
// steps wait in registers, which so add to the ring.
template <typename Lines, int kFeatures, int kRows, int kHeld = 0>
struct NarrowLinear {
  static constexpr int kWarps = kMaxSlices;
  static constexpr int kThreads = kWarps * kWarpSize;
  // With up to 96, a block can start beside one of the routed experts.
  static constexpr int kRegisters = kHeld == 0 ? 80 : kHeld <= 3 ? 96 : 224;
  static constexpr int kSumStride = 20;

  // A stage of one warp, and at the end its sums.
  union Slot {
    struct {
      typename Lines::template Tile<kFeatures> weights;
      Line inputs[kRows];
    } step;
    float sums[8][kSumStride];
  };
  static constexpr size_t kHeldInputBytes =
      kWarps * kHeld * kRows * sizeof(Line);
  // ReadAhead adds a flag.
  static constexpr int kStages =
      (kMaxSharedBytes - sizeof(Barrier) - kHeldInputBytes) /
      (kWarps * sizeof(Slot));
  static constexpr int kStepsAhead = kHeld + kStages;

  // Whether every slice has steps to fill the registers and the ring, those are
  // much of it, and all blocks run at once.
  static bool Suits(const LinearJob& job, const LinearTiling& t,
                    const Gpu& gpu) {
    const int whole_steps = job.first.weight.cols / (t.slices * kStepColumns);
    return whole_steps >= kStepsAhead && whole_steps <= 3 * kStepsAhead &&
           static_cast<int>(Tile(job, t).grid.blocks.y) <= gpu.multiprocessors;
  }

  static LinearTiling Tile(const LinearJob& job, LinearTiling t) {
    const int block_features = kWarps / t.slices * kFeatures;
    t.first_groups = CeilDiv(job.first.weight.rows, block_features);
    t.grid = {.blocks = dim3(1, t.first_groups + CeilDiv(job.second.weight.rows,
                                                         block_features)),
              .threads = kThreads,
              .shared_bytes = kHeldInputBytes + std::min(t.steps, kStages) *
                                                    kWarps * sizeof(Slot)};
    return t;
  }

  __device__ __forceinline__ static void Run(const LinearJob& job,
                                             const LinearTiling& t, int group) {
    t.ahead.Prepare();
    const Product& product = group < t.first_groups ? job.first : job.second;
    const Matrix weight = product.weight;
    const int lane = Lane();
    const int warp = WarpIndex();
    const int slice_bits = __ffs(t.slices) - 1;
    const int block_features = (kWarps >> slice_bits) * kFeatures;
    const int first_feature =
        (group < t.first_groups ? group : group - t.first_groups) *
        block_features;
    const int feature = first_feature + (warp >> slice_bits) * kFeatures;
    const int first_column = (warp & (t.slices - 1)) * kStepColumns;
    const int stride = t.slices * kStepColumns;
    Line* const lines = PinnedSharedMemory<Line>();
    Line* const held_inputs = lines + warp * kHeld * kRows;
    Slot* const slots = reinterpret_cast<Slot*>(lines + kWarps * kHeld * kRows);
    Slot* const ring = slots + warp;
    // Columns from the warp's current step to the end of a row.
    int left = feature < weight.rows ? weight.cols - first_column : 0;

    typename Lines::template Copier<kFeatures, kWarpSize> weights(
        weight, feature, first_column, stride);
    LineCopier<kRows, kWarpSize> inputs(job.x, weight.cols, job.rows,
                                        first_column, stride);
    // The held steps pass through the ring, and leave the next in its first
    // slot.
    const auto weights_of = [&](int step) -> auto& {
      const int stage = step + RoundUp(kHeld, kStages) - kHeld;
      return ring[(kHeld > 0 ? stage % kStages : stage) * kWarps].step.weights;
    };
#pragma unroll 1
    for (int step = 0; step < kStages && step * stride < left; ++step) {
      t.ahead.Pace();
      weights.CopyStep(weights_of(step));
    }
    const int weight_place = Pinned(Lines::WeightPlace(0, kFeatures));
    WeightStep<Lines> held[std::max(kHeld, 1)];
#pragma unroll
    for (int step = 0; step < kHeld; ++step) {
      t.ahead.Pace();
      AwaitCopies<kStages - 1>();
      __syncwarp();
      held[step].Load(weights_of(step), weight_place);
      __syncwarp();
      weights.CopyStep(weights_of(step));
    }
    left -= kHeld * stride;

    const int input_place = Pinned(Lines::InputPlace(0, job.rows));
    // In the last phase a warp has a row, and a lane four features.
    const int out_feature = lane * 4;
    const bool has_output =
        warp < job.rows &&
        out_feature < min(block_features, weight.rows - first_feature);
    const Destination destination(product,
                                  has_output ? first_feature + out_feature : 0);
    const int out_place =
        Pinned((out_feature / kFeatures << slice_bits) * sizeof(Slot) +
               (warp * kSumStride + out_feature % kFeatures) * sizeof(float));
    t.ahead.Await(weight, first_feature, /*stride=*/1,
                  min(block_features, weight.rows - first_feature));
    if constexpr (kHeld > 0)
      inputs.template CopySteps<kHeld>(held_inputs, kRows * sizeof(Line),
                                       kHeld * stride);
    inputs.template CopySteps<kStages>(ring->step.inputs, kWarps * sizeof(Slot),
                                       left);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) CommitCopies();

    // Each operand is replaced by the next step's as soon as it has been used.
    WeightStep<Lines> w;
    InputStep<Lines> x;
    AwaitCopies<kStages - 1>();
    __syncwarp();
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      x.Load(held_inputs + i * kRows, input_place);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        MultiplyQuarter(sums, held[i], x, quarter);
    }
    w.Load(ring->step.weights, weight_place);
    x.Load(ring->step.inputs, input_place);
    Slot* slot = ring;
    const auto multiply = [&] {
      slot = slot == ring + (kStages - 1) * kWarps ? ring : slot + kWarps;
      AwaitCopies<kStages - 2>();
      __syncwarp();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        MultiplyQuarter(sums, w, x, quarter);
        w.LoadQuarter(slot->step.weights, weight_place, quarter);
        if (quarter % 2 == 1)
          x.LoadHalf(slot->step.inputs, input_place, quarter / 2);
      }
    };
#pragma unroll 1
    for (; left > kStages * stride; left -= stride) {
      Slot* const spent = slot;
      multiply();
      weights.CopyStep(spent->step.weights);
      inputs.CopyStep(spent->step.inputs);
      CommitCopies();
    }
#pragma unroll 1
    for (; left > stride; left -= stride) {
      multiply();
      CommitCopies();
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      MultiplyQuarter(sums, w, x, quarter);

    __syncwarp();
    StoreSums<kSumStride>(ring->sums[0], sums);
    __syncthreads();
    if (!has_output) return;
    const std::byte* first_slice =
        reinterpret_cast<std::byte*>(slots) + out_place;
    float4 total;
    WithSlices(t.slices, [&]<int kSlices>() {
      total = AddSlices<kSlices>(
          [&](int i) { return Load<float4>(first_slice + i * sizeof(Slot)); });
    });
    destination.Put(warp, total);
  }
};

}  // namespace kdtree::cuda
