// The drafter's grouped-query attention.

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/fp8_cell.h"
#include "kernels/cpu/vectors.h"

namespace kdtree::cpu {
namespace {

constexpr int kDraftPairDim = 2 * kHeadDim;  // A key and its value.

// Prepares one of the drafter's queries or keys.
void NormalizeAndRotate(const Norm& norm, const Rotary& rotary, int position,
                        float* x) {
  Normalize(norm, x, kHeadDim);
  for (int i = 0; i < kHeadDim / 2; ++i) {
    RotatePair(rotary, position, i, x[i], x[i + kHeadDim / 2]);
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

}  // namespace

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
