// Kimi's latent attention and the drafter's grouped-query attention.

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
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

// The cells of those of a slot's first `count` positions that this rank owns.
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

// The cells that row `r` sees, as far as this rank owns their positions.
Cells SeenCells(const MlaAttendParams& params, int r) {
  const KvPool& cache = params.cache;
  const Row* rows = params.batch.rows;
  const Row& row = rows[r];
  Cells cells = PagedCells(cache, params.layer, params.batch.page_table,
                           row.slot, row.position - row.depth + 1);
  for (int depth = 1; depth <= row.depth; ++depth) {
    const Row& ancestor = rows[r - row.index + row.path[depth]];
    if (!cache.share.Owns(ancestor.position)) continue;
    cells.push_back(
        CellOf(cache, params.layer, cache.share.Place(ancestor.cell)));
  }
  return cells;
}

// Where a key or a value lies within a cell.
struct Field {
  int offset = 0;
  int size = 0;
};

// Returns the logarithm of the sum of the scores' exponentials.
double Softmax(Vector& scores) {
  if (scores.empty()) return -std::numeric_limits<double>::infinity();
  const float peak = std::ranges::max(scores);
  for (float& score : scores) score = std::exp(score - peak);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (float& score : scores) score /= static_cast<float>(total);
  return peak + std::log(total);
}

void WriteMlaCell(const float* values, KvFormat format, float* cell) {
  if (format == KvFormat::kFp8) {
    *reinterpret_cast<Fp8Cell*>(cell) = EncodeCell(values);
  } else {
    std::copy_n(values, kMlaCellDim, cell);
  }
}

void WriteDraftHead(const float* values, KvFormat format, float* head) {
  if (format == KvFormat::kFp8) {
    *reinterpret_cast<Fp8Head*>(head) = EncodeHead(values);
  } else {
    std::copy_n(values, kDraftPairDim, head);
  }
}

// Decodes the drafter's `cells` from FP8, and points them into the result.
Vector DecodeDraftCells(Cells& cells, int kv_heads) {
  Vector values(cells.size() * kv_heads * kDraftPairDim);
  float* next = values.data();
  for (const float*& cell : cells) {
    const auto* heads =
        reinterpret_cast<const Fp8Head*>(std::exchange(cell, next));
    for (int head = 0; head < kv_heads; ++head, next += kDraftPairDim)
      DecodeHead(heads[head], next);
  }
  return values;
}

struct Attended {
  Vectors mixes;
  std::vector<double> log_sums;  // What Softmax returned.
};

// softmax(scale * query . keys) values, for each of several adjacent queries.
// They visit a cell together, so that it is fetched once.
Attended Attend(const float* queries, int heads, const Cells& cells, Field key,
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

Attended AttendToLatents(const MlaAttendParams& params, int r,
                         const float* queries, int heads) {
  return Attend(queries, heads, SeenCells(params, r), /*key=*/{0, kMlaCellDim},
                /*value=*/{0, kLatentDim}, params.scale, params.cache.format);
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

// One head's result over one rank's share of a context.
struct Partial {
  float latent[kLatentDim];
  double log_sum;
};

// Of the ranks' partial results, which lie `stride` apart.
Vector Merge(const Partial* first, size_t stride, int ranks) {
  double peak = first->log_sum;
  for (int rank = 0; rank < ranks; ++rank)
    peak = std::max(peak, first[rank * stride].log_sum);
  Vector weights(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    weights[rank] = static_cast<float>(first[rank * stride].log_sum - peak);
  Softmax(weights);
  Vector latent(kLatentDim);
  for (int rank = 0; rank < ranks; ++rank) {
    AddScaled(first[rank * stride].latent, weights[rank], latent.data(),
              kLatentDim);
  }
  return latent;
}

// These two return the mixed latents of `rows`, by head and then row.
std::vector<Vectors> AttendWhole(const MlaAttendParams& params,
                                 const std::vector<int>& rows) {
  const size_t heads = params.heads;
  std::vector<Vectors> latents(heads, Vectors(rows.size()));
  ForEachRow(params.batch, rows, 2 * heads * kMlaCellDim, [&](size_t i) {
    Attended own = AttendToLatents(
        params, rows[i], Floats(params.queries) + rows[i] * heads * kMlaCellDim,
        params.heads);
    for (size_t head = 0; head < heads; ++head)
      latents[head][i] = std::move(own.mixes[head]);
  });
  return latents;
}

std::vector<Vectors> AttendDealt(Collective& collective,
                                 const MlaAttendParams& params,
                                 const std::vector<int>& rows) {
  const size_t heads = params.heads;
  const size_t width = heads * kMlaCellDim;
  const int ranks = params.cache.share.ranks;
  const size_t size = rows.size() * width;
  Vector mine(size);
  Scatter(Gather(Floats(params.queries), width, rows), mine.data(), width,
          AllRows(static_cast<int>(rows.size())));
  Vector queries(ranks * size);
  collective.AllGather(mine.data(), queries.data(), size * sizeof(float));

  // [rows, ranks, heads], by the rank that asked.
  std::vector<Partial> partials(rows.size() * ranks * heads);
  ForEachRow(params.batch, rows, 2 * width, [&](size_t i) {
    Vector all(ranks * width);
    for (int rank = 0; rank < ranks; ++rank)
      std::copy_n(&queries[rank * size + i * width], width, &all[rank * width]);
    const auto [mixes, log_sums] =
        AttendToLatents(params, rows[i], all.data(), ranks * params.heads);
    for (size_t head = 0; head < mixes.size(); ++head) {
      Partial& partial = partials[i * mixes.size() + head];
      std::ranges::copy(mixes[head], partial.latent);
      partial.log_sum = log_sums[head];
    }
  });
  std::vector<Partial> answers(ranks * partials.size());
  collective.AllGather(partials.data(), answers.data(),
                       partials.size() * sizeof(Partial));

  std::vector<Vectors> latents(heads);
  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t head = 0; head < heads; ++head) {
      latents[head].push_back(
          Merge(&answers[(i * ranks + params.cache.share.rank) * heads + head],
                partials.size(), ranks));
    }
  }
  return latents;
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
    if (!params.cache.share.Holds(row.cell)) continue;
    float* cell = &down[i][query_rank];
    Normalize({weights.latent_norm, kLatentNormEpsilon}, cell, kLatentDim);
    RotateInterleaved(params.rotary, row.position, cell + kLatentDim);
    WriteMlaCell(
        cell, params.cache.format,
        CellOf(params.cache, params.layer, params.cache.share.Place(row.cell)));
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
  constexpr size_t kRoundRows = 32;  // Bounds what the ranks exchange at once.
  const bool dealt = params.cache.share.is_dealt();
  const size_t width = params.heads * kHeadDim;
  float* out = Floats(params.out);
  std::fill_n(out, params.batch.size * width, 0.0F);

  const std::vector<int> live = LiveRows(params.batch);
  const size_t step = dealt ? kRoundRows : live.size();
  for (size_t first = 0; first < live.size(); first += step) {
    const std::vector<int> rows(
        live.begin() + first,
        live.begin() + std::min(first + step, live.size()));
    const std::vector<Vectors> latents =
        dealt ? AttendDealt(*collective_, params, rows)
              : AttendWhole(params, rows);
    for (int head = 0; head < params.heads; ++head) {
      const Matrix value_up = HeadOf(params.value_up, head, params.heads);
      Scatter(Multiply(value_up, latents[head]), out + head * kHeadDim, width,
              rows);
    }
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
    Vector decoded;
    if (params.cache.format == KvFormat::kFp8)
      decoded = DecodeDraftCells(cells, params.kv_heads);
    for (int i = 0; i < (causal ? row.index + 1 : kBlockSize); ++i) {
      cells.push_back(&qkv[r - row.index + i][query_width]);
    }
    for (int head = 0; head < params.heads; head += group) {
      const int key = head / group * kDraftPairDim;
      Scatter(Attend(&qkv[r][head * kHeadDim], group, cells, {key, kHeadDim},
                     {key + kHeadDim, kHeadDim}, scale)
                  .mixes,
              Floats(params.out) + r * query_width + head * kHeadDim, kHeadDim,
              AllRows(group));
    }
  });
}

void CpuBackend::StoreDraftKv(const StoreDraftKvParams& params) {
  const KvPool& cache = params.cache;
  const int stride = DraftHeadWidth(cache.format, sizeof(float));
  const int width = cache.width / stride * kDraftPairDim;
  for (const int64_t r : LiveRows(params.batch)) {
    const Row& row = params.batch.rows[r];
    const float* from = Floats(params.kv) + r * cache.layers * width;
    for (int layer = 0; layer < cache.layers; ++layer) {
      const Norm norm = {params.key_norms.weight + layer * kHeadDim,
                         params.key_norms.epsilon};
      for (int at = 0; at < cache.width; at += stride, from += kDraftPairDim) {
        Vector head(from, from + kDraftPairDim);
        NormalizeAndRotate(norm, params.rotary, row.position, head.data());
        WriteDraftHead(head.data(), cache.format,
                       CellOf(cache, layer, row.cell) + at);
      }
    }
  }
}

}  // namespace kdtree::cpu
