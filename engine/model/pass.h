// One batch on its way through a model, and the moves that both models make.
#pragma once

#include "engine/model/activations.h"
#include "kernels/ops.h"

namespace kdtree {

// The target's tables of tokens, which the drafter borrows.
struct Vocabulary {
  int first_token = 0;  // Of this rank's slice.
  Matrix embedding;
  Matrix lm_head;
};

struct Pass {
  // residual = the embeddings; x = norm(residual). Collective.
  void Embed(const Vocabulary& vocabulary, Norm norm) const;

  // residual = terms; x = norm(residual). Collective.
  void StartResidual(Norm norm) const;

  // residual += terms; x = norm(residual). Collective.
  // A tap goes to a.taps.
  void AddToResidual(Norm norm, int term_count = 1, Tap tap = {}) const;

  void Linear(const Real* in, Matrix weight, Real* out) const;

  // terms = mlp(x).
  void Mlp(const MlpWeights& weights) const;

  // Scores the first `rows` rows of x.
  Logits LmHead(const Vocabulary& vocabulary, int rows) const;

  Ops& ops;
  Batch batch;
  const Activations& a;
};

}  // namespace kdtree
