#include "engine/step/layout.h"

#include <algorithm>
#include <initializer_list>

#include "engine/step/packed.h"
#include "kernels/arena.h"
#include "kernels/fp8.h"

namespace kdtree {
namespace {

int BlockRows(const RankSpec& spec) {
  return spec.draft ? spec.limits.slots * kBlockSize : 0;
}

void Cover(OpLimits& limits, std::initializer_list<Matrix> matrices) {
  for (const Matrix& matrix : matrices) {
    if (matrix.format == Format::kBf16) continue;
    limits.quantized_weights = std::max(limits.quantized_weights,
                                        size_t{1} * matrix.rows * matrix.cols);
  }
}

void Cover(OpLimits& limits, const MlpWeights& mlp) {
  Cover(limits, {mlp.gate_up, mlp.down});
  limits.mlp_width = std::max(limits.mlp_width, mlp.down.cols);
}

void Cover(OpLimits& limits, const MoeWeights& moe) {
  Cover(limits, {moe.router});
  Cover(limits, moe.shared);
  limits.experts = moe.routed.experts;
  limits.expert_width = moe.routed.width;
  limits.top_k = moe.top_k;
}

OpLimits FindOpLimits(const RankSpec& spec, const Layout& layout) {
  const StepLimits& step = spec.limits;
  OpLimits limits = {
      .rows = std::max(step.tree_rows + step.chunk_tokens, BlockRows(spec)),
      .tree_rows = step.tree_rows,
      .streams = step.slots,
      // A drafter's block may reach past its stream's last page.
      .context = step.pages_per_slot * kPageTokens + kBlockSize,
      .hidden = spec.target.hidden_size,
      .heads = layout.kimi.layers[0].attention.heads,
      .kv_ranks = spec.deals_kv ? spec.shard.ranks : 1,
      .query_rank = layout.kimi.layers[0].attention.query_rank(),
      .vocabulary = layout.kimi.vocabulary.lm_head.rows};
  for (const KimiLayer& layer : layout.kimi.layers) {
    const MlaWeights& mla = layer.attention;
    Cover(limits, {mla.down, mla.query_up, mla.key_up, layer.attention_out});
    std::visit([&](const auto& ffn) { Cover(limits, ffn); }, layer.ffn);
  }
  if (const auto& dflash = layout.dflash) {
    limits.draft_heads = dflash->heads;
    Cover(limits, {dflash->context_kv, dflash->layers[0].qkv});
    Cover(limits, dflash->layers[0].mlp);
  }
  return limits;
}

RequestState TakeState(Arena& arena, size_t real_size, const RankSpec& spec,
                       const Layout& layout, int pages) {
  const StepLimits& limits = spec.limits;
  const int page_cells = pages * kPageTokens;
  const int tokens = layout.op_limits.vocabulary;
  const auto pool = [&](int layers, int width, KvFormat format,
                        KvShare share) -> KvPool {
    const int cells = share.Place(page_cells + limits.tree_rows);
    return {
        .data = arena.Take<Real>(int64_t{layers} * cells * width, real_size),
        .layers = layers,
        .cells = cells,
        .width = width,
        .format = format,
        .share = share};
  };
  const KvShare dealt = {spec.shard.rank, spec.shard.ranks, page_cells};
  return {
      .target_kv = pool(spec.target.num_hidden_layers,
                        MlaCellWidth(spec.kv_format, real_size), spec.kv_format,
                        spec.deals_kv ? dealt : KvShare{}),
      .draft_kv = spec.draft
                      ? pool(spec.draft->num_hidden_layers,
                             layout.dflash->kv_heads *
                                 DraftHeadWidth(spec.kv_format, real_size),
                             spec.kv_format, KvShare{})
                      : KvPool{},
      .first_scratch_cell = page_cells,
      .page_table = {arena.Take<int32_t>(int64_t{limits.slots} *
                                         limits.pages_per_slot),
                     limits.pages_per_slot},
      .cursors = arena.Take<Cursor>(limits.slots),
      .token_states = {arena.Take<TokenState>(int64_t{limits.slots} * tokens),
                       layout.kimi.vocabulary.first_token, tokens}};
}

Activations TakeActivations(Arena& arena, size_t real_size,
                            const RankSpec& spec, const Layout& layout) {
  const OpLimits& limits = layout.op_limits;
  const size_t rows = limits.rows;
  const auto reals = [&](int width) {
    return arena.Take<Real>(rows * width, real_size);
  };
  int projected = limits.heads * kMlaCellDim;
  if (const auto& dflash = layout.dflash) {
    projected = std::max(
        {projected, dflash->layers[0].qkv.rows, dflash->context_kv.rows});
  }
  const size_t scored_rows = std::max(limits.tree_rows, BlockRows(spec));
  Activations a = {
      .hidden = limits.hidden,
      .residual = arena.Take<float>(rows * limits.hidden),
      .x = reals(limits.hidden),
      .terms = reals((limits.top_k + 1) * limits.hidden),
      .projected = reals(projected),
      .attended = reals(std::max(limits.heads, limits.draft_heads) * kHeadDim),
      .taps = layout.dflash ? reals(layout.dflash->fc.cols) : nullptr,
      .logits = arena.Take<float>(scored_rows * limits.vocabulary)};
  for (const KimiLayer& layer : layout.kimi.layers) {
    a.routes.push_back(std::holds_alternative<MoeWeights>(layer.ffn)
                           ? arena.Take<Route>(rows * limits.top_k)
                           : nullptr);
  }
  return a;
}

Workspace TakeWorkspace(Arena& arena, size_t real_size, const RankSpec& spec,
                        const Layout& layout) {
  const int slots = spec.limits.slots;
  const size_t start = arena.used();
  return {.rows = arena.Take<Row>(layout.op_limits.rows),
          .plan = arena.Take<std::byte>(PackedPlan::MaxBytes(spec.limits)),
          .candidates = arena.Take<Candidates>(slots),
          .trees = arena.Take<Tree>(slots),
          .first_rows = arena.Take<int32_t>(slots),
          .choices = arena.Take<Choice>(spec.limits.tree_rows),
          .result = arena.Take<std::byte>(PackedResult::MaxBytes(slots)),
          .activations = TakeActivations(arena, real_size, spec, layout),
          .masks = arena.Take<uint32_t>(int64_t{spec.limits.tree_rows} *
                                        layout.mask_words.count),
          .scored_rows = arena.Take<Row>(spec.limits.tree_rows),
          .scored_stream = arena.Take<Stream>(1),
          .bytes = arena.used() - start};
}

}  // namespace

Activations Layout::ActivationsFrom(int row, size_t real_size) const {
  Activations a = workspace.activations;
  const auto skip = [&](Real*& rows, size_t width) {
    rows = reinterpret_cast<Real*>(reinterpret_cast<std::byte*>(rows) +
                                   row * width * real_size);
  };
  a.residual += ptrdiff_t{row} * a.hidden;
  skip(a.x, a.hidden);
  skip(a.terms, size_t{1} * (op_limits.top_k + 1) * a.hidden);
  if (dflash) skip(a.taps, dflash->fc.cols);
  for (Route*& routes : a.routes) {
    if (routes != nullptr) routes += ptrdiff_t{row} * op_limits.top_k;
  }
  return a;
}

Layout Layout::At(std::byte* memory, const Backend& backend,
                  const RankSpec& spec, int pages) {
  Arena arena(memory);
  Layout layout;
  ManifestWriter kimi(backend, arena, layout.kimi_manifest,
                      spec.target.quantization);
  layout.kimi = DescribeKimi(spec.target, spec.shard, kimi);
  if (spec.draft) {
    ManifestWriter dflash(backend, arena, layout.dflash_manifest);
    layout.dflash = DescribeDflash(*spec.draft, spec.target.hidden_size,
                                   spec.shard, dflash);
  }
  layout.op_limits = FindOpLimits(spec, layout);
  layout.mask_words = WordRange::Covering(layout.kimi.vocabulary.first_token,
                                          layout.op_limits.vocabulary);
  layout.state = TakeState(arena, backend.real_size(), spec, layout, pages);
  layout.workspace = TakeWorkspace(arena, backend.real_size(), spec, layout);
  if (spec.draft) {
    layout.taps = DflashTaps(*spec.draft, spec.target, spec.shard);
  }
  layout.bytes = arena.used();
  return layout;
}

}  // namespace kdtree
