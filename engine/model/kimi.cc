#include "engine/model/kimi.h"

namespace kdtree {
namespace {

// Writes the KV of x, and its queries.
void Project(const Pass& pass, const KimiWeights& w, KvPool cache, int index) {
  pass.ops.MlaProject({.x = pass.a.x,
                       .batch = pass.batch,
                       .weights = w.layers[index].attention,
                       .rotary = w.rotary,
                       .cache = cache,
                       .layer = index,
                       .queries = pass.a.projected});
}

// terms = attention(x).
void Attention(const Pass& pass, const KimiWeights& w, KvPool cache,
               int index) {
  const auto& [ops, batch, a] = pass;
  const KimiLayer& layer = w.layers[index];
  Project(pass, w, cache, index);
  ops.MlaAttend({.queries = a.projected,
                 .batch = batch,
                 .heads = layer.attention.heads,
                 .scale = w.attention_scale,
                 .cache = cache,
                 .layer = index,
                 .value_up = layer.attention.value_up,
                 .out = a.attended,
                 .key_up = layer.attention.key_up});
  pass.Linear(a.attended, layer.attention_out, a.terms);
}

// terms = ffn(x). Returns how many terms each row has.
int FeedForward(const Pass& pass, const KimiLayer& layer, Route* routes) {
  if (const auto* dense = std::get_if<MlpWeights>(&layer.ffn)) {
    pass.Mlp(*dense);
    return 1;
  }
  const auto& experts = std::get<MoeWeights>(layer.ffn);
  pass.ops.Moe({.x = pass.a.x,
                .batch = pass.batch,
                .weights = experts,
                .routes = routes,
                .terms = pass.a.terms});
  return experts.top_k + 1;
}

void RunLayer(std::span<const Pass> passes, const KimiWeights& w, KvPool cache,
              int index, Tap tap) {
  const KimiLayer& layer = w.layers[index];
  for (const Pass& pass : passes) {
    // A back end keeps one plan, which a lone pass can use for all layers.
    if (passes.size() > 1) pass.ops.PlanAttention(pass.batch, cache.share);
    Attention(pass, w, cache, index);
    pass.AddToResidual(layer.ffn_norm);
  }
  for (const Pass& pass : passes) {
    const int terms = FeedForward(pass, layer, pass.a.routes[index]);
    pass.AddToResidual(layer.next_norm, terms, tap);
  }
}

Pass TreesOf(Pass pass) {
  pass.batch = {.rows = pass.batch.rows,
                .size = pass.batch.tree_rows,
                .tree_rows = pass.batch.tree_rows,
                .page_table = pass.batch.page_table};
  return pass;
}

}  // namespace

void RunKimi(std::span<const Pass> passes, const KimiWeights& w, KvPool cache,
             std::span<const Tap> taps, bool outputs_chunks) {
  const auto tap = [&](int i) { return taps.empty() ? Tap{} : taps[i]; };
  const int last = static_cast<int>(w.layers.size()) - 1;
  const bool chunks_stop_early = passes.front().batch.chunk_count > 0 &&
                                 !outputs_chunks && tap(last).columns == 0;
  Ops& ops = passes.back().ops;
  for (const Pass& pass : passes) pass.Embed(w.vocabulary, w.first_norm);
  if (passes.size() == 1) ops.PlanAttention(passes[0].batch, cache.share);
  for (int i = 0; i < (chunks_stop_early ? last : last + 1); ++i)
    RunLayer(passes, w, cache, i, tap(i));
  ops.CatchUp();
  if (!chunks_stop_early) return;

  // Of the last layer, the chunks need only their KV.
  for (const Pass& pass : passes) Project(pass, w, cache, last);
  const Pass trees = TreesOf(passes.back());
  if (trees.batch.size == 0) return;
  ops.PlanAttention(trees.batch, cache.share);
  RunLayer({&trees, 1}, w, cache, last, Tap{});
}

}  // namespace kdtree
