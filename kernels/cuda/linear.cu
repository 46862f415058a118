#include "kernels/cuda/linear.cuh"

namespace kdtree::cuda {
namespace {

__global__ void StoreSumsKernel(const float* sums, Product product) {
  AwaitPreviousKernel();
  const int row = blockIdx.x;
  const int features = product.weight.rows;
  for (int feature = threadIdx.x * 4; feature < features;
       feature += blockDim.x * 4) {
    Destination(product, feature)
        .Put(row, Load<float4>(sums + int64_t{row} * features + feature));
  }
}

void LargeProduct(Queue& queue, const Blas& blas, const Bf16* x, int rows,
                  Product product) {
  const Matrix weight = product.weight.format == Format::kBf16
                            ? product.weight
                            : DecodeMatrix(queue, product.weight, blas.weights);
  const auto multiply = [&](void* out, cudaDataType type, int stride) {
    const float one = 1;
    const float zero = 0;
    const cublasStatus_t status =
        cublasGemmEx(blas.handle, CUBLAS_OP_T, CUBLAS_OP_N, weight.rows, rows,
                     weight.cols, &one, weight.data, CUDA_R_16BF, weight.cols,
                     x, CUDA_R_16BF, weight.cols, &zero, out, type, stride,
                     CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS) queue.Note(cudaErrorLaunchFailure);
  };
  LinearOutput& out = product.out;
  if (out.exact == nullptr && out.gain == nullptr && !out.swiglu) {
    return multiply(out.rounded, CUDA_R_16BF, out.rounded_stride);
  }
  float* sums = out.exact != nullptr ? out.exact : blas.sums;
  multiply(sums, CUDA_R_32F, weight.rows);
  if (out.rounded == nullptr) return;
  out.exact = nullptr;
  queue.Launch(StoreSumsKernel, {.blocks = dim3(rows), .threads = 256}, sums,
               product);
}

}  // namespace

void Linear(Queue& queue, const Blas& blas, const LinearJob& job) {
  if (job.rows == 0) return;
  if (job.rows > kSameBitsRows) {
    for (const Product& product : {job.first, job.second}) {
      if (product.weight.rows > 0)
        LargeProduct(queue, blas, job.x, job.rows, product);
    }
    return;
  }
  const Format format = job.first.weight.format;
  if (job.second.weight.rows > 0 && job.second.weight.format != format) {
    Linear(queue, blas, {job.x, job.rows, job.first});
    Linear(queue, blas, {job.x, job.rows, job.second});
  } else if (format == Format::kBf16) {
    LaunchLinear<Bf16Lines>(queue, job);
  } else {
    QuantizedLinear(queue, job);
  }
}

}  // namespace kdtree::cuda
