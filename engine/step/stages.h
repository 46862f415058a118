// The work of a step, as ops. Nothing here knows whether it is being recorded.
#pragma once

#include <functional>

#include "engine/step/layout.h"
#include "engine/step/packed.h"
#include "engine/step/plan.h"
#include "engine/step/spec.h"
#include "kernels/backend.h"

namespace kdtree {

// Every stage reads the plan that was last copied to the workspace.
class Stages {
 public:
  // The arguments must outlive this.
  Stages(Backend& ops, const RankSpec& spec, const Layout& layout)
      : ops_(ops), spec_(spec), layout_(layout) {}

  Streams StreamsUpTo(int capacity) const;

  // Grants pages and resets cursors.
  void Apply(const StepPlan& plan) const;

  // Proposes candidates for up to `capacity` streams.
  void Draft(int capacity) const;

  // Unless the step `drafted`, each tree is its root. Doing it again changes
  // nothing.
  void BuildTrees(Streams streams, bool drafted) const;

  // Builds the streams' trees in `tree_rows` rows, and runs them and the chunks
  // of `plan` as far as the trees' logits. Only its chunks tie the work to one
  // plan. The `leading_chunks` are from ArrangeChunks. `after_model` may
  // enqueue work on the model's output for the chunks that `plan` scores.
  void Verify(int tree_rows, bool drafted, const StepPlan& plan = {},
              int leading_chunks = 0,
              const std::function<void()>& after_model = nullptr) const;

  // The rows that Verify runs with these arguments, less the list of chunks.
  Batch BatchOf(int tree_rows, bool drafted, const StepPlan& plan = {}) const;

  // After Verify, chooses a token at each tree row, and keeps each tree's
  // matching path.
  void Choose(const Batch& batch, bool drafted, TokenMasks masks = {}) const;

  // Runs both models over the largest batch, all of it padding. REQUIRES: the
  // plan has no streams.
  void Rehearse() const;

 private:
  const PlanHeader* header() const;
  Pass PackRows(Streams streams, int tree_rows, bool drafted,
                const StepPlan& plan) const;
  void RunTarget(const Pass& pass, int leading_chunks,
                 bool outputs_chunks) const;
  void StoreDraftContext(const Pass& pass) const;
  void Accept(Streams streams, const Batch& batch, bool drafted) const;

  Backend& ops_;
  const RankSpec& spec_;
  const Layout& layout_;
};

}  // namespace kdtree
