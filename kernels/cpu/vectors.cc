#include "kernels/cpu/vectors.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "kernels/decode.h"
#include "kernels/vectorized.h"

namespace kdtree::cpu {

std::vector<int> AllRows(int count) {
  std::vector<int> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

std::vector<int> LiveRows(const Batch& batch) {
  std::vector<int> rows = AllRows(batch.size);
  std::erase_if(rows, [&](int row) { return batch.rows[row].is_padding(); });
  return rows;
}

Vectors Gather(const float* array, size_t stride, std::span<const int> rows) {
  Vectors vectors;
  for (const int row : rows) {
    vectors.emplace_back(array + row * stride, array + (row + 1) * stride);
  }
  return vectors;
}

void Scatter(const Vectors& vectors, float* array, size_t stride,
             std::span<const int> rows) {
  for (size_t i = 0; i < rows.size(); ++i) {
    std::ranges::copy(vectors[i], array + rows[i] * stride);
  }
}

Vectors Columns(const Vectors& vectors, int first, int count) {
  Vectors columns;
  for (const Vector& vector : vectors) {
    const auto begin = vector.begin() + first;
    columns.emplace_back(begin, begin + count);
  }
  return columns;
}

Matrix HeadOf(const Matrix& matrix, int head, int heads) {
  Matrix part = matrix;
  part.rows /= heads;
  part.data = reinterpret_cast<const Bf16*>(matrix.row(head * part.rows));
  return part;
}

KDTREE_VECTORIZED float Dot(const float* a, const float* b, int count) {
  // Not `auto`, which would forget that Lanes may be unaligned.
  const Lanes* x = reinterpret_cast<const Lanes*>(a);
  const Lanes* y = reinterpret_cast<const Lanes*>(b);
  Lanes sums[4] = {};  // Several, so that no addition waits for the last.
  for (int i = 0; i < count / kLanes; i += 4) {
    sums[0] += x[i] * y[i];
    sums[1] += x[i + 1] * y[i + 1];
    sums[2] += x[i + 2] * y[i + 2];
    sums[3] += x[i + 3] * y[i + 3];
  }
  const Lanes s = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
}

KDTREE_VECTORIZED void AddScaled(const float* x, float scale, float* sum,
                                 int count) {
  for (int i = 0; i < count; i += kLanes) {
    *reinterpret_cast<Lanes*>(sum + i) +=
        scale * *reinterpret_cast<const Lanes*>(x + i);
  }
}

Vectors Multiply(const Matrix& weight, const Vectors& x) {
  if (x.empty()) return {};
  Vectors y(x.size(), Vector(weight.rows));
  const size_t work = (x.size() + 2) * weight.cols;
  ParallelRanges(weight.rows, work, [&](int first, int end) {
    Vector decoded(weight.cols);
    for (int row = first; row < end; ++row) {
      DecodeRow(weight.format, weight.row(row), weight.cols, decoded.data());
      for (size_t i = 0; i < x.size(); ++i) {
        y[i][row] = Dot(decoded.data(), x[i].data(), weight.cols);
      }
    }
  });
  return y;
}

void Normalize(const Norm& norm, float* x, int count) {
  const float scale = 1 / std::sqrt(Dot(x, x, count) / count + norm.epsilon);
  for (int i = 0; i < count; ++i) x[i] = ToFloat(norm.weight[i]) * x[i] * scale;
}

}  // namespace kdtree::cpu
