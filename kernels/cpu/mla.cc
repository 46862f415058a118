// Kimi's multi-head latent attention.

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/fp8_cell.h"
#include "kernels/cpu/vectors.h"

namespace kdtree::cpu {
namespace {

void RotateInterleaved(const Rotary& rotary, int position, float* x) {
  for (int i = 0; i < kRopeDim / 2; ++i) {
    RotatePair(rotary, position, i, x[2 * i], x[2 * i + 1]);
  }
}

void WriteMlaCell(const float* values, KvFormat format, float* cell) {
  if (format == KvFormat::kFp8) {
    *reinterpret_cast<Fp8Cell*>(cell) = EncodeCell(values);
  } else {
    std::copy_n(values, kMlaCellDim, cell);
  }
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

Attended AttendToLatents(const MlaAttendParams& params, int r,
                         const float* queries, int heads) {
  return Attend(queries, heads, SeenCells(params, r), /*key=*/{0, kMlaCellDim},
                /*value=*/{0, kLatentDim}, params.scale, params.cache.format);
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

}  // namespace kdtree::cpu
