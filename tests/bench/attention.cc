#include "tests/bench/attention.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/cpu/fp8_cell.h"

namespace kdtree {
namespace {

constexpr int kHeads = 8;
constexpr int kRanks = 8;
constexpr int kLayers = 16;

std::vector<Row> Chains(const AttentionOptions& options, int context,
                        int first_scratch_cell) {
  std::vector<Row> rows;
  for (int stream = 0; stream < options.streams; ++stream) {
    for (int depth = 0; depth < options.rows; ++depth) {
      Row row = {.token = 0,
                 .position = context - 1 + depth,
                 .slot = stream,
                 .cell = first_scratch_cell + static_cast<int>(rows.size()),
                 .stream = stream,
                 .index = depth,
                 .segment_rows = options.rows,
                 .depth = depth};
      std::iota(row.path, row.path + depth + 1, 0);
      rows.push_back(row);
    }
  }
  return rows;
}

// Noise would not do for codes and scales, so encoded cells are repeated.
void FillFp8(Backend& backend, const KvPool& pool) {
  const size_t count = int64_t{pool.layers} * pool.cells;
  std::vector<Fp8Cell> first(std::min<size_t>(count, 1000));
  std::mt19937 random(1);
  std::uniform_real_distribution<float> noise(-1, 1);
  for (Fp8Cell& cell : first) {
    float values[kMlaCellDim];
    std::ranges::generate(values, [&] { return noise(random); });
    cell = cpu::EncodeCell(values);
  }
  auto* cells = reinterpret_cast<Fp8Cell*>(pool.data);
  backend.Copy(cells, first.data(), first.size() * sizeof(Fp8Cell));
  for (size_t done = first.size(); done < count; done *= 2) {
    backend.Copy(cells + done, cells,
                 std::min(done, count - done) * sizeof(Fp8Cell));
  }
}

absl::StatusOr<Figures> TimeContext(Backend& backend,
                                    const AttentionOptions& options,
                                    int context) {
  const int rows = options.streams * options.rows;
  const int pages_per_slot = CeilDiv(context, kPageTokens);
  const std::vector<int32_t> pages =
      ScatteredPages(options.streams * pages_per_slot);
  const int page_cells = static_cast<int>(pages.size()) * kPageTokens;
  const KvShare share =
      options.dealt ? KvShare{0, kRanks, page_cells} : KvShare{};
  // Layers enough that a gigabyte passes before any is read again.
  const int layers = std::max(kLayers, (1 << 20) / share.Place(page_cells));

  DeviceArrays arrays(backend);
  const auto noise = [&](size_t count) -> absl::StatusOr<Real*> {
    ASSIGN_OR_RETURN(Real * values, arrays.Empty<Real>(count, sizeof(Bf16)));
    FillNoise(backend, values, count * sizeof(Bf16));
    return values;
  };
  const KvFormat format = options.fp8 ? KvFormat::kFp8 : KvFormat::kReal;
  MlaAttendParams params = {
      .batch = {.size = rows,
                .tree_rows = rows,
                .plain = options.rows == 1,
                .page_table = {.pages_per_slot = pages_per_slot}},
      .heads = kHeads,
      .scale = 0.1F,
      .cache = {.layers = layers,
                .cells = share.Place(page_cells + rows),
                .width = MlaCellWidth(format, sizeof(Bf16)),
                .format = format,
                .share = share}};
  ASSIGN_OR_RETURN(params.batch.rows,
                   arrays.Holding(Chains(options, context, page_cells)));
  ASSIGN_OR_RETURN(params.batch.page_table.pages, arrays.Holding(pages));
  ASSIGN_OR_RETURN(params.queries, noise(size_t{kHeads} * kMlaCellDim * rows));
  ASSIGN_OR_RETURN(params.cache.data, noise(params.cache.Offset(layers, 0)));
  if (options.fp8) FillFp8(backend, params.cache);
  ASSIGN_OR_RETURN(params.out, noise(size_t{kHeads} * kHeadDim * rows));
  ASSIGN_OR_RETURN(const Real* value_up,
                   noise(size_t{kHeads} * kHeadDim * kLatentDim));
  params.value_up = {reinterpret_cast<const Bf16*>(value_up), kHeads * kHeadDim,
                     kLatentDim};

  backend.PlanAttention(params.batch, share);
  ASSIGN_OR_RETURN(const double seconds,
                   TimeInGraph(backend, layers, [&](int layer) {
                     params.layer = layer;
                     backend.MlaAttend(params);
                   }));
  const double bytes = 1.0 * options.streams * context * params.cache.width *
                       sizeof(Bf16) / share.ranks;
  return Figures{{"context", context},
                 {"rows", rows},
                 {"layer_us", seconds * 1e6},
                 {"floor_us", bytes / kH200BytesPerSecond * 1e6}};
}

}  // namespace

Results Attention(Backend& backend, const AttentionOptions& options) {
  const int rows = options.streams * options.rows;
  RETURN_IF_ERROR(backend.Reserve(
      {.rows = rows,
       .tree_rows = rows,
       .streams = options.streams,
       .context = std::ranges::max(options.contexts) + kBlockSize,
       .heads = kHeads,
       .kv_ranks = options.dealt ? kRanks : 1,
       .vocabulary = 16}));
  std::vector<Figures> results;
  for (const int context : options.contexts) {
    ASSIGN_OR_RETURN(results.emplace_back(),
                     TimeContext(backend, options, context));
  }
  return results;
}

}  // namespace kdtree
