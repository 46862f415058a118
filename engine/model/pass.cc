#include "engine/model/pass.h"

namespace kdtree {
namespace {

AddNormParams AddNorm(const Pass& pass, Norm norm) {
  return {.terms = pass.a.terms,
          .rows = pass.batch.size,
          .width = pass.a.hidden,
          .residual = pass.a.residual,
          .norm = norm,
          .out = pass.a.x,
          .may_lag = pass.batch.is_half};
}

}  // namespace

void Pass::Embed(const Vocabulary& vocabulary, Norm norm) const {
  ops.Embed({.batch = batch,
             .table = vocabulary.embedding,
             .first_token = vocabulary.first_token,
             .out = a.terms});
  StartResidual(norm);
}

void Pass::StartResidual(Norm norm) const {
  AddNormParams params = AddNorm(*this, norm);
  params.first = true;
  ops.AllReduceAddNorm(params);
}

void Pass::AddToResidual(Norm norm, int term_count, Tap tap) const {
  AddNormParams params = AddNorm(*this, norm);
  params.term_count = term_count;
  params.tap = tap;
  if (tap.columns > 0) params.tap.out = a.taps;
  ops.AllReduceAddNorm(params);
}

void Pass::Linear(const Real* in, Matrix weight, Real* out) const {
  ops.Linear({.x = in, .rows = batch.size, .weight = weight, .out = out});
}

void Pass::Mlp(const MlpWeights& weights) const {
  ops.Mlp({.x = a.x, .rows = batch.size, .weights = weights, .out = a.terms});
}

Logits Pass::LmHead(const Vocabulary& vocabulary, int rows) const {
  const Matrix& head = vocabulary.lm_head;
  ops.Linear({.x = a.x, .rows = rows, .weight = head, .logits = a.logits});
  return {.data = a.logits,
          .first_token = vocabulary.first_token,
          .tokens = head.rows};
}

}  // namespace kdtree
