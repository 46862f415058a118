// A rank with random weights whose drafts are accepted as a real drafter's are.
#pragma once

#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "engine/step/rank.h"
#include "tests/bench/projection.h"

namespace kdtree {

// Runs the whole of each step, but decides its outcome. At a temperature this
// high the model's token is the one with the most noise, which is known ahead,
// and the drafter's candidates are overwritten before the trees are built.
//
// A stream stays at the position of its last reset. Roots and prompts become
// random tokens of those that the rank can embed.
class ScriptedRank final : public StepRunner {
 public:
  // `runner` is `rank`, or passes its steps on to it. REQUIRES: it is rank 0.
  static absl::StatusOr<std::unique_ptr<ScriptedRank>> Make(Backend& backend,
                                                            Rank& rank,
                                                            StepRunner& runner,
                                                            int slots);

  // REQUIRED before a step that drafts.
  void set_drafter(const ScriptedDrafter& drafter) { drafter_ = drafter; }

  // What the slot's stream emits in each step, as far as that gets.
  const Future& future(int slot) const { return slots_[slot].future; }

  void Launch(const StepPlan& plan) override;
  absl::StatusOr<StepResult> Collect() override { return runner_.Collect(); }
  double step_seconds() const override { return runner_.step_seconds(); }
  std::span<const DraftRecord> drafts() const override {
    return runner_.drafts();
  }

 private:
  struct Slot {
    int position = -1;
    Future future = {};
  };

  ScriptedRank(Backend& backend, Rank& rank, StepRunner& runner, int slots,
               Buffer pinned);

  void Move(int slot, int position);
  Candidates* Script(size_t draft) const;

  StepRunner& runner_;
  const int tokens_;
  const Buffer pinned_;  // The candidates of each step in flight.
  std::vector<Slot> slots_;
  std::optional<ScriptedDrafter> drafter_;
  std::mt19937 random_{1};
  size_t written_ = 0;   // Steps that drafted.
  size_t uploaded_ = 0;  // Likewise, for the rank's thread.
};

}  // namespace kdtree
