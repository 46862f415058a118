#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "kernels/cpu/fp8_cell.h"

namespace kdtree::cpu {

void RotatePair(const Rotary& rotary, int position, int pair, float& a,
                float& b) {
  const auto phase = static_cast<int64_t>(position * rotary.turns[pair]);
  const double angle = static_cast<double>(phase) * 0x1p-63 * std::numbers::pi;
  const double cos = rotary.amplitude * std::cos(angle);
  const double sin = rotary.amplitude * std::sin(angle);
  const double turned_a = a * cos - b * sin;
  b = static_cast<float>(a * sin + b * cos);
  a = static_cast<float>(turned_a);
}

Cells PagedCells(const KvPool& pool, int layer, const PageTable& table,
                 int slot, int count) {
  const KvShare& share = pool.share;
  Cells cells;
  for (int position = share.rank; position < count; position += share.ranks) {
    cells.push_back(
        CellOf(pool, layer, share.Place(table.Cell(slot, position))));
  }
  return cells;
}

double Softmax(Vector& scores) {
  if (scores.empty()) return -std::numeric_limits<double>::infinity();
  const float peak = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - peak);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (float& score : scores) score /= static_cast<float>(total);
  return peak + std::log(total);
}

// The queries visit a cell together, so that it is fetched once.
Attended Attend(const float* queries, int heads, const Cells& cells, Field key,
                Field value, float scale, KvFormat format) {
  float decoded[kMlaCellDim];
  const auto read = [&](size_t i) -> const float* {
    if (format == KvFormat::kReal) return cells[i];
    DecodeCell(*reinterpret_cast<const Fp8Cell*>(cells[i]), decoded);
    return decoded;
  };
  Vectors scores(heads, Vector(cells.size()));
  for (size_t i = 0; i < cells.size(); ++i) {
    const float* cell = read(i);
    for (int head = 0; head < heads; ++head) {
      scores[head][i] =
          scale * Dot(queries + head * key.size, cell + key.offset, key.size);
    }
  }
  std::vector<double> log_sums(heads);
  std::ranges::transform(scores, log_sums.begin(), Softmax);
  Vectors mixes(heads, Vector(value.size));
  for (size_t i = 0; i < cells.size(); ++i) {
    const float* cell = read(i);
    for (int head = 0; head < heads; ++head) {
      AddScaled(cell + value.offset, scores[head][i], mixes[head].data(),
                value.size);
    }
  }
  return {std::move(mixes), std::move(log_sums)};
}

void ForEachRow(const Batch& batch, const std::vector<int>& rows, size_t width,
                const std::function<void(size_t)>& attend) {
  size_t longest = 0;
  for (const int r : rows)
    longest = std::max<size_t>(longest, batch.rows[r].position);
  ParallelRanges(rows.size(), longest * width, [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) attend(i);
  });
}

}  // namespace kdtree::cpu
