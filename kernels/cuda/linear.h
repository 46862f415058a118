// Dense products, from one row to a whole prompt.
#pragma once

#include <cublas_v2.h>

#include "kernels/cuda/queue.h"
#include "kernels/ops.h"

namespace kdtree::cuda {

// Where the FP32 sums of a product go. Either form or both may be wanted.
struct LinearOutput {
  float* exact = nullptr;  // [rows, weight.rows].
  Bf16* rounded = nullptr;
  int rounded_stride = 0;
  int rounded_features = 0;    // Only so many are rounded, from the first.
  const Bf16* gain = nullptr;  // Multiplies each feature before rounding.
  bool swiglu = false;         // Rounds one value for each gate and up pair.
  // [rows, rounded_stride / 4]: for each four rounded features, the sum of
  // their exact squares. A norm then has a quarter as much to read.
  float* squares = nullptr;
};

inline LinearOutput Rounded(Bf16* out, int features) {
  return {
      .rounded = out, .rounded_stride = features, .rounded_features = features};
}

inline LinearOutput Activated(Bf16* out, int features) {
  return {.rounded = out,
          .rounded_stride = features / 2,
          .rounded_features = features,
          .swiglu = true};
}

struct Product {
  Matrix weight;
  LinearOutput out;
};

// One or two products of the same input.
struct LinearJob {
  const Bf16* x = nullptr;  // [rows, first.weight.cols].
  int rows = 0;
  Product first;
  Product second;
  // The kernel before waits for other ranks, so there is time to fetch more.
  bool follows_all_reduce = false;
};

// Where products of more than kSameBitsRows rows are computed.
struct Blas {
  cublasHandle_t handle = nullptr;
  float* sums = nullptr;    // [rows, weight.rows].
  Bf16* weights = nullptr;  // Room to decode a quantised matrix.
};

void Linear(Queue& queue, const Blas& blas, const LinearJob& job);

}  // namespace kdtree::cuda
