// What both models' attention is written in.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "kernels/cpu/vectors.h"
#include "kernels/ops.h"

namespace kdtree::cpu {

// What a query sees: a pointer to each token's cell, by position.
using Cells = std::vector<const float*>;

// Where a key or a value lies within a cell.
struct Field {
  int offset = 0;
  int size = 0;
};

struct Attended {
  Vectors mixes;
  std::vector<double> log_sums;  // What Softmax returned.
};

// Turns (a, b), which are pair number `pair` of a query or a key.
void RotatePair(const Rotary& rotary, int position, int pair, float& a,
                float& b);

// The cells of those of a slot's first `count` positions that this rank owns.
Cells PagedCells(const KvPool& pool, int layer, const PageTable& table,
                 int slot, int count);

// In place. Returns the logarithm of the sum of the scores' exponentials.
double Softmax(Vector& scores);

// softmax(scale * query . keys) values, for each of several adjacent queries.
// In FP8, each of `cells` is one of Kimi's, an Fp8Cell.
Attended Attend(const float* queries, int heads, const Cells& cells, Field key,
                Field value, float scale, KvFormat format = KvFormat::kReal);

// Calls `attend(i)` for each index into `rows`, on threads if their contexts
// are long. A row reads `width` values for each token that it sees.
void ForEachRow(const Batch& batch, const std::vector<int>& rows, size_t width,
                const std::function<void(size_t)>& attend);

}  // namespace kdtree::cpu
