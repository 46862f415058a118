// The dense product for 9 to kSameBitsRows rows, where reading the inputs again
// for every few features would cost more than reading the weights.
//
// A block sums one slice of 64 features, which share their inputs through
// shared memory, and a cluster holds the slices.
#pragma once

#include <algorithm>

#include "kernels/cuda/linear_tile.cuh"

namespace kdtree::cuda {

template <typename Lines, int kRows>  // Rows of a block: 16, 32, 64 or 128.
struct WideLinear {
  static constexpr int kFeatures = 64;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRegisters = 168;  // For three blocks at once.
  static constexpr int kRowWarps = kRows < 64 ? 1 : 2;
  static constexpr int kRowTiles = kRows / 8 / kRowWarps;
  static constexpr int kFeatureTiles = kFeatures / 16 / (kWarps / kRowWarps);
  static constexpr int kSumStride = kFeatures + 4;

  struct Stage {
    typename Lines::template Tile<kFeatures> weights;
    Line inputs[kRows];
  };
  static constexpr int kStages = 72 * 1024 / sizeof(Stage);
  static constexpr int kStepsAhead = kStages;

  using Sums = float[kRows][kSumStride];

  static LinearTiling Tile(const LinearJob& job, LinearTiling t) {
    const int row_blocks = CeilDiv(job.rows, kRows);
    t.block_rows = CeilDiv(job.rows, row_blocks);
    t.first_groups = CeilDiv(job.first.weight.rows, kFeatures);
    t.grid = {.blocks = dim3(
                  t.slices,
                  t.first_groups + CeilDiv(job.second.weight.rows, kFeatures),
                  row_blocks),
              .threads = kThreads,
              .shared_bytes = std::max(
                  std::min(t.steps, kStages) * sizeof(Stage), sizeof(Sums)),
              .cluster = t.slices};
    return t;
  }

  __device__ __forceinline__ static void Multiply(
      const Stage& stage, int weight_place, int input_place,
      float4 (&sums)[kRowTiles][kFeatureTiles]) {
    WeightStep<Lines> w[kFeatureTiles];
#pragma unroll
    for (int j = 0; j < kFeatureTiles; ++j)
      w[j].Load(stage.weights, weight_place, j * 16);
    // Two independent sums at a time hide each other's latency.
    constexpr int kAtOnce = 2 / kFeatureTiles;
#pragma unroll
    for (int first = 0; first < kRowTiles; first += kAtOnce) {
      InputStep<Lines> x[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        x[i].Load(stage.inputs + (first + i) * 8, input_place);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const int i = k % kAtOnce;
          const int j = k % kFeatureTiles;
          MultiplyQuarter(sums[first + i][j], w[j], x[i], quarter);
        }
      }
    }
  }

  __device__ __forceinline__ static void Run(const LinearJob& job,
                                             const LinearTiling& t, int group) {
    t.ahead.Prepare();
    const Product& product = group < t.first_groups ? job.first : job.second;
    const Matrix weight = product.weight;
    const int warp = threadIdx.x / kWarpSize;
    const int first_feature =
        (group < t.first_groups ? group : group - t.first_groups) * kFeatures;
    const int first_row = blockIdx.z * t.block_rows;
    const int rows = min(t.block_rows, job.rows - first_row);
    const int stride = t.slices * kStepColumns;
    Stage* const ring = PinnedSharedMemory<Stage>();

    const int first_column = blockIdx.x * kStepColumns;
    // Columns from the current step to the end of a row.
    int left = weight.cols - first_column;

    typename Lines::template Copier<kFeatures, kThreads> weights(
        weight, first_feature, first_column, stride);
    LineCopier<kRows, kThreads> inputs(job.x + first_row * weight.cols,
                                       weight.cols, rows, first_column, stride);
#pragma unroll 1
    for (int stage = 0; stage < kStages && stage * stride < left; ++stage) {
      t.ahead.Pace();
      weights.CopyStep(ring[stage].weights);
    }

    const int warp_row = warp % kRowWarps * kRowTiles * 8;
    const int warp_feature = warp / kRowWarps * kFeatureTiles * 16;
    const int weight_place = Pinned(Lines::WeightPlace(warp_feature, 16));
    const int input_place = Pinned(Lines::InputPlace(warp_row, 8));
    // The blocks that share these features take turns at them.
    const int turn = blockIdx.z * gridDim.x + blockIdx.x;
    const int turns = gridDim.z * gridDim.x;
    t.ahead.Await(
        weight, first_feature + turn, turns,
        CeilDiv(min(kFeatures, weight.rows - first_feature) - turn, turns));
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      if (stage * stride < left) inputs.CopyStep(ring[stage].inputs);
      CommitCopies();
    }

    float4 sums[kRowTiles][kFeatureTiles] = {};
    Stage* spent = nullptr;
#pragma unroll 1
    for (Stage* stage = ring; left > 0; left -= stride) {
      AwaitCopies<kStages - 2>();
      __syncthreads();
      if (spent != nullptr) {
        if (left > (kStages - 1) * stride) {
          weights.CopyStep(spent->weights);
          inputs.CopyStep(spent->inputs);
        }
        CommitCopies();
      }
      Multiply(*stage, weight_place, input_place, sums);
      spent = stage;
      stage = stage == ring + kStages - 1 ? ring : stage + 1;
    }
    __syncthreads();

    Sums& shared_sums = *reinterpret_cast<Sums*>(ring);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kFeatureTiles; ++j)
        StoreSums<kSumStride>(
            &shared_sums[warp_row + i * 8][warp_feature + j * 16], sums[i][j]);
    }

    // The blocks take turns at the rows.
    const int out_feature = threadIdx.x % 16 * 4;
    const bool has_output = first_feature + out_feature < weight.rows;
    const Destination destination(product,
                                  has_output ? first_feature + out_feature : 0);
    PublishSharedToCluster();
    WithSlices(t.slices, [&]<int kSlices>() {
      constexpr int kRowStep = kThreads / 16 * kSlices;
      constexpr int kAtOnce =
          std::min(kMaxSlices / kSlices, CeilDiv(kRows, kRowStep));
#pragma unroll 1
      for (int row = threadIdx.x / 16 * kSlices + blockIdx.x;
           has_output && row < rows; row += kAtOnce * kRowStep) {
        float4 totals[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          float* own = &shared_sums[row + i * kRowStep][out_feature];
          totals[i] = AddSlices<kSlices>([&](int slice) {
            return Load<float4>(InClusterBlock(own, slice));
          });
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (row + i * kRowStep < rows)
            destination.Put(first_row + row + i * kRowStep, totals[i]);
        }
      }
    });
    LeaveClusterTogether();
  }
};

}  // namespace kdtree::cuda
