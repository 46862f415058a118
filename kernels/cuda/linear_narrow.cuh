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

// The features and rows are a warp's: 8 or 16, and 2 or 8.
template <typename Lines, int kFeatures, int kRows>
struct NarrowLinear {
  static constexpr int kWarps = kMaxSlices;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kResident = 3;
  static constexpr int kSumStride = 20;

  // A stage of one warp, and at the end its sums.
  union Slot {
    struct {
      typename Lines::template Tile<kFeatures> weights;
      Line inputs[kRows];
    } step;
    float sums[8][kSumStride];
  };
  // ReadAhead adds a flag.
  static constexpr int kStages =
      (kMaxSharedBytes - sizeof(Barrier)) / (kWarps * sizeof(Slot));

  static LinearTiling Tile(const LinearJob& job, LinearTiling t) {
    const int block_features = kWarps / t.slices * kFeatures;
    t.first_groups = CeilDiv(job.first.weight.rows, block_features);
    t.grid = {
        .blocks = dim3(1, t.first_groups +
                              CeilDiv(job.second.weight.rows, block_features)),
        .threads = kThreads,
        .shared_bytes = std::min(t.steps, kStages) * kWarps * sizeof(Slot)};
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
    Slot* const slots = PinnedSharedMemory<Slot>();
    Slot* const ring = slots + warp;
    // Columns from the warp's current step to the end of a row.
    int left = feature < weight.rows ? weight.cols - first_column : 0;

    typename Lines::template Copier<kFeatures, kWarpSize> weights(
        weight, feature, first_column, stride);
    LineCopier<kRows, kWarpSize> inputs(job.x, weight.cols, job.rows,
                                        first_column, stride);
#pragma unroll 1
    for (int stage = 0; stage < kStages && stage * stride < left; ++stage) {
      t.ahead.Pace();
      weights.CopyStep(ring[stage * kWarps].step.weights);
    }

    const int weight_place = Pinned(Lines::WeightPlace(0, kFeatures));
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
    inputs.template CopySteps<kStages>(ring->step.inputs, kWarps * sizeof(Slot),
                                       left);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) CommitCopies();

    // Each operand is replaced by the next step's as soon as it has been used.
    WeightStep<Lines> w;
    InputStep<Lines> x;
    AwaitCopies<kStages - 1>();
    __syncwarp();
    w.Load(ring->step.weights, weight_place);
    x.Load(ring->step.inputs, input_place);
    float4 sums = {};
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
