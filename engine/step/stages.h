// The work of a step, as ops. Nothing here knows whether it is being recorded.
#pragma once

#include "engine/step/layout.h"
#include "engine/step/plan.h"
#include "engine/step/spec.h"
#include "engine/step/wire.h"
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

  // Builds the streams' trees in `tree_rows` rows, runs them and the chunks of
  // `plan`, and keeps each tree's matching path. Only its chunks tie the work
  // to one plan. Unless the step `drafted`, each tree is its root. The
  // `leading_chunks` are from ArrangeChunks.
  void Verify(int tree_rows, bool drafted, const StepPlan& plan = {},
              int leading_chunks = 0) const;

  // Runs both models over the largest batch, all of it padding. REQUIRES: the
  // plan has no streams.
  void Rehearse() const;

 private:
  const PlanHeader* header() const;
  void BuildTrees(Streams streams, bool drafted) const;
  Pass PackRows(Streams streams, int tree_rows, bool drafted,
                const StepPlan& plan) const;
  void RunTarget(const Pass& pass, int leading_chunks) const;
  void StoreDraftContext(const Pass& pass) const;
  void Accept(Streams streams, const Batch& batch, bool drafted) const;

  Backend& ops_;
  const RankSpec& spec_;
  const Layout& layout_;
};

}  // namespace kdtree
