// The dense kernels for FP8 and NVFP4, apart so that they compile side by side
// with BF16's.

#include "kernels/cuda/linear.cuh"
#include "kernels/cuda/quantized_lines.cuh"

namespace kdtree::cuda {
namespace {

// A block decodes a row, and a thread a chunk at a time.
template <typename Chunks>
__global__ void DecodeMatrixKernel(Matrix weight, Bf16* out) {
  AwaitPreviousKernel();
  const RowLayout layout(Chunks::kFormat, weight.cols);
  const std::byte* row = weight.row(blockIdx.x);
  out += int64_t{blockIdx.x} * weight.cols;
  for (int column = threadIdx.x * kChunkColumns; column < weight.cols;
       column += blockDim.x * kChunkColumns) {
    const int chunk = column / kChunkColumns;
    uint32_t words[kStepChunks];
#pragma unroll
    for (int i = 0; i < kStepChunks; ++i) {
      const int at = (column & -kStepColumns) + i * kChunkColumns;
      words[i] = Load<uint32_t>(
          row + Chunks::WordOffset(layout, at < weight.cols ? at : 0));
    }
    const SplitScales scales =
        SplitScales::Of(Chunks::Scale(words, chunk % kStepChunks), 0);
    const auto codes = reinterpret_cast<const Chunks::Codes*>(row)[chunk];
    const auto pair = [&](int i) {
      return scales.Apply(Chunks::Pair(codes, i), /*second=*/false);
    };
    Store(out + column, uint4{pair(0), pair(1), pair(2), pair(3)});
    Store(out + column + 8, uint4{pair(4), pair(5), pair(6), pair(7)});
  }
}

}  // namespace

Matrix DecodeMatrix(Queue& queue, const Matrix& weight, Bf16* out) {
  queue.Launch(weight.format == Format::kFp8 ? DecodeMatrixKernel<Fp8Chunks>
                                             : DecodeMatrixKernel<Nvfp4Chunks>,
               {.blocks = dim3(weight.rows), .threads = 64}, weight, out);
  return {out, weight.rows, weight.cols};
}

void QuantizedLinear(Queue& queue, const LinearJob& job) {
  if (job.first.weight.format == Format::kFp8) {
    return LaunchLinear<QuantizedLines<Fp8Chunks>>(queue, job);
  }
  LaunchLinear<QuantizedLines<Nvfp4Chunks>>(queue, job);
}

}  // namespace kdtree::cuda
