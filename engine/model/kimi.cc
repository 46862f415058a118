#include "engine/model/kimi.h"

namespace kdtree {
namespace {

// terms = attention(x).
void Attention(const Pass& pass, const KimiWeights& w, KvPool cache,
               int index) {
  const auto& [ops, batch, a] = pass;
  const KimiLayer& layer = w.layers[index];
  ops.MlaProject({.x = a.x,
                  .batch = batch,
                  .weights = layer.attention,
                  .rotary = w.rotary,
                  .cache = cache,
                  .layer = index,
                  .queries = a.projected});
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

}  // namespace

void RunKimi(std::span<const Pass> passes, const KimiWeights& w, KvPool cache,
             std::span<const Tap> taps) {
  for (const Pass& pass : passes) pass.Embed(w.vocabulary, w.first_norm);
  for (int i = 0; i < std::ssize(w.layers); ++i) {
    const KimiLayer& layer = w.layers[i];
    for (const Pass& pass : passes) {
      // A back end keeps one plan, which a lone pass can use for all layers.
      if (i == 0 || passes.size() > 1)
        pass.ops.PlanAttention(pass.batch, cache.share);
      Attention(pass, w, cache, i);
      pass.AddToResidual(layer.ffn_norm);
    }
    for (const Pass& pass : passes) {
      const int terms = FeedForward(pass, layer, pass.a.routes[i]);
      pass.AddToResidual(layer.next_norm, terms,
                         taps.empty() ? Tap{} : taps[i]);
    }
  }
  passes.back().ops.CatchUp();
}

}  // namespace kdtree
