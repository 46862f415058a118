// Kimi's latent attention and the drafter's grouped-query attention.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/parallel.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/fp8_cell.h"
#include "kernels/cpu/vectors.h"

namespace kdtree::cpu {
namespace {

// What a query sees: a pointer to each token's cell, by position.
using Cells = std::vector<const float*>;

constexpr int kDraftPairDim = 2 * kHeadDim;  // A key and its value.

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

void RotateInterleaved(const Rotary& rotary, int position, float* x) {
  for (int i = 0; i < kRopeDim / 2; ++i) {
    RotatePair(rotary, position, i, x[2 * i], x[2 * i + 1]);
  }
}

// Prepares one of the drafter's queries or keys.
void NormalizeAndRotate(const Norm& norm, const Rotary& rotary, int position,
                        float* x) {
  Normalize(norm, x, kHeadDim);
  for (int i = 0; i < kHeadDim / 2; ++i) {
    RotatePair(rotary, position, i, x[i], x[i + kHeadDim / 2]);
  }
}

// The cells of a slot's first `count` positions.
Cells PagedCells(const KvPool& pool, int layer, const PageTable& table,
                 int slot, int count) {
  Cells cells(count);
  for (int position = 0; position < count; ++position) {
    cells[position] = CellOf(pool, layer, table.Cell(slot, position));
  }
  return cells;
}

// Where a key or a value lies within a cell.
struct Field {
  int offset = 0;
  int size = 0;
};

void Softmax(Vector& scores) {
  const float peak = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - peak);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (float& score : scores) score /= static_cast<float>(total);
}

void WriteMlaCell(const float* values, KvFormat format, float* cell) {
  if (format == KvFormat::kFp8) {
    *reinterpret_cast<Fp8Cell*>(cell) = EncodeCell(values);
  } else {
    std::copy_n(values, kMlaCellDim, cell);
  }
}

// softmax(scale * query . keys) values, for each of several adjacent queries.
// They visit a cell together, so that it is fetched once.
Vectors Attend(const float* queries, int heads, const Cells& cells, Field key,
               Field value, float scale, KvFormat format = KvFormat::kReal) {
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
  std::ranges::for_each(scores, Softmax);
  Vectors mixes(heads, Vector(value.size));
  for (size_t i = 0; i < cells.size(); ++i) {
    const float* cell = read(i);
    for (int head = 0; head < heads; ++head) {
      AddScaled(cell + value.offset, scores[head][i], mixes[head].data(),
                value.size);
    }
  }
  return mixes;
}

// Calls `attend(i)` for each index into `rows`, on threads if their contexts
// are long. A row reads `width` values for each token that it sees.
void ForEachRow(const Batch& batch, const std::vector<int>& rows, size_t width,
                const std::function<void(size_t)>& attend) {
  size_t longest = 0;
  for (const int r : rows)
    longest = std::max<size_t>(longest, batch.rows[r].position);
  ParallelRanges(rows.size(), longest * width, [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) attend(i);
  });
}

}  // namespace

void CpuBackend::MlaProject(const MlaProjectParams& params) {
  const MlaWeights& weights = params.weights;
  const Batch& batch = params.batch;
  const int query_rank = weights.query_rank();
  const std::vector<int> rows = LiveRows(batch);
  Vectors down =
      Multiply(weights.down, Gather(Floats(params.x), weights.down.cols, rows));

  Vectors compressed = Columns(down, 0, query_rank);
  for (size_t i = 0; i < rows.size(); ++i) {
    const Row& row = batch.rows[rows[i]];
    if (weights.query_norm != nullptr) {
      Normalize({weights.query_norm, kLatentNormEpsilon}, compressed[i].data(),
                query_rank);
    }
    float* cell = &down[i][query_rank];
    Normalize({weights.latent_norm, kLatentNormEpsilon}, cell, kLatentDim);
    RotateInterleaved(params.rotary, row.position, cell + kLatentDim);
    WriteMlaCell(cell, params.cache.format,
                 CellOf(params.cache, params.layer, row.cell));
  }

  const size_t stride = weights.heads * kMlaCellDim;
  std::fill_n(Floats(params.queries), batch.size * stride, 0.0F);
  for (int head = 0; head < weights.heads; ++head) {
    const Vectors queries =
        weights.query_norm != nullptr
            ? Multiply(HeadOf(weights.query_up, head, weights.heads),
                       compressed)
            : Columns(compressed, head * kQueryDim, kQueryDim);
    Vectors rotated = Columns(queries, kHeadDim, kRopeDim);
    for (size_t i = 0; i < rows.size(); ++i) {
      RotateInterleaved(params.rotary, batch.rows[rows[i]].position,
                        rotated[i].data());
    }
    const Vectors absorbed =
        Multiply(HeadOf(weights.key_up, head, weights.heads),
                 Columns(queries, 0, kHeadDim));
    float* out = Floats(params.queries) + head * kMlaCellDim;
    Scatter(absorbed, out, stride, rows);
    Scatter(rotated, out + kLatentDim, stride, rows);
  }
}

void CpuBackend::MlaAttend(const MlaAttendParams& params) {
  const Batch& batch = params.batch;
  const size_t heads = params.heads;
  const std::vector<int> rows = LiveRows(batch);

  std::vector<Vectors> latents(heads, Vectors(rows.size()));
  ForEachRow(batch, rows, 2 * heads * kMlaCellDim, [&](size_t i) {
    const int r = rows[i];
    const Row& row = batch.rows[r];
    Cells cells = PagedCells(params.cache, params.layer, batch.page_table,
                             row.slot, row.position - row.depth + 1);
    for (int depth = 1; depth <= row.depth; ++depth) {
      const Row& ancestor = batch.rows[r - row.index + row.path[depth]];
      cells.push_back(CellOf(params.cache, params.layer, ancestor.cell));
    }
    Vectors mixes =
        Attend(Floats(params.queries) + r * heads * kMlaCellDim, params.heads,
               cells, /*key=*/{0, kMlaCellDim},
               /*value=*/{0, kLatentDim}, params.scale, params.cache.format);
    for (size_t head = 0; head < heads; ++head) {
      latents[head][i] = std::move(mixes[head]);
    }
  });

  float* out = Floats(params.out);
  std::fill_n(out, batch.size * heads * kHeadDim, 0.0F);
  for (int head = 0; head < params.heads; ++head) {
    const Matrix value_up = HeadOf(params.value_up, head, params.heads);
    Scatter(Multiply(value_up, latents[head]), out + head * kHeadDim,
            heads * kHeadDim, rows);
  }
}

void CpuBackend::DraftAttend(const DraftAttendParams& params) {
  const Batch& batch = params.batch;
  const size_t query_width = params.heads * kHeadDim;
  const std::vector<int> rows = LiveRows(batch);

  Vectors qkv =
      Gather(Floats(params.qkv), query_width + params.kv_heads * kDraftPairDim,
             AllRows(batch.size));
  for (const int r : rows) {
    const int position = batch.rows[r].position;
    for (int head = 0; head < params.heads; ++head) {
      NormalizeAndRotate(params.query_norm, params.rotary, position,
                         &qkv[r][head * kHeadDim]);
    }
    for (int head = 0; head < params.kv_heads; ++head) {
      NormalizeAndRotate(params.key_norm, params.rotary, position,
                         &qkv[r][query_width + head * kDraftPairDim]);
    }
  }

  const int group = params.heads / params.kv_heads;
  const float scale = params.variant->score_gain / std::sqrt(float{kHeadDim});
  const bool causal = params.window > 0 && params.variant->causal;
  std::fill_n(Floats(params.out), batch.size * query_width, 0.0F);
  ForEachRow(batch, rows, 2 * query_width, [&](size_t live) {
    const int r = rows[live];
    const Row& row = batch.rows[r];
    Cells cells = PagedCells(params.cache, params.layer, batch.page_table,
                             row.slot, row.position - row.index);
    if (params.window > 0 && row.position >= params.window) {
      cells.erase(cells.begin(),
                  cells.begin() + row.position - params.window + 1);
    }
    for (int i = 0; i < (causal ? row.index + 1 : kBlockSize); ++i) {
      cells.push_back(&qkv[r - row.index + i][query_width]);
    }
    for (int head = 0; head < params.heads; head += group) {
      const int key = head / group * kDraftPairDim;
      Scatter(Attend(&qkv[r][head * kHeadDim], group, cells, {key, kHeadDim},
                     {key + kHeadDim, kHeadDim}, scale),
              Floats(params.out) + r * query_width + head * kHeadDim, kHeadDim,
              AllRows(group));
    }
  });
}

void CpuBackend::StoreDraftKv(const StoreDraftKvParams& params) {
  const KvPool& cache = params.cache;
  for (const int64_t r : LiveRows(params.batch)) {
    const Row& row = params.batch.rows[r];
    for (int layer = 0; layer < cache.layers; ++layer) {
      float* cell = CellOf(cache, layer, row.cell);
      std::copy_n(Floats(params.kv) + (r * cache.layers + layer) * cache.width,
                  cache.width, cell);
      const Norm norm = {params.key_norms.weight + layer * kHeadDim,
                         params.key_norms.epsilon};
      for (int key = 0; key < cache.width; key += kDraftPairDim) {
        NormalizeAndRotate(norm, params.rotary, row.position, cell + key);
      }
    }
  }
}

}  // namespace kdtree::cpu
