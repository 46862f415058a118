// The arithmetic that the CPU's ops are written in. Every sum has an order that
// its length alone fixes, so no vector's result depends on those beside it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/ops.h"

namespace kdtree::cpu {

using Vector = std::vector<float>;
using Vectors = std::vector<Vector>;

inline float* Floats(Real* reals) { return reinterpret_cast<float*>(reals); }

inline const float* Floats(const Real* reals) {
  return reinterpret_cast<const float*>(reals);
}

inline float* CellOf(const KvPool& pool, int layer, int cell) {
  return Floats(pool.data) + pool.Offset(layer, cell);
}

// Lists of row numbers.
std::vector<int> AllRows(int count);
std::vector<int> LiveRows(const Batch& batch);  // Those that are not padding.

// Copy the listed rows of an array, whose rows are `stride` apart, out and in.
Vectors Gather(const float* array, size_t stride, std::span<const int> rows);
void Scatter(const Vectors& vectors, float* array, size_t stride,
             std::span<const int> rows);

// Elements [first, first + count) of each vector.
Vectors Columns(const Vectors& vectors, int first, int count);

// One of the `heads` matrices that are stacked in `matrix`.
Matrix HeadOf(const Matrix& matrix, int head, int heads);

// `count` is a multiple of 32 in both.
float Dot(const float* a, const float* b, int count);
void AddScaled(const float* x, float scale, float* sum, int count);

// The product of `weight` with each vector.
Vectors Multiply(const Matrix& weight, const Vectors& x);

// In place.
void Normalize(const Norm& norm, float* x, int count);

}  // namespace kdtree::cpu
