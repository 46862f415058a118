// Runs each step on all ranks, and watches that they finish it and agree.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "engine/step/peers.h"
#include "engine/step/plan.h"
#include "engine/step/rank.h"
#include "kernels/backend.h"

namespace kdtree {

std::string EncodePlan(const StepPlan& plan);
absl::StatusOr<StepPlan> DecodePlan(std::string_view bytes);

// The life of every rank, the leader's too: it launches and collects steps as
// told until the group ends, and returns why. It shows `observe` each result
// before it reports the step done.
absl::Status ServeSteps(
    Rank& rank, Peers& peers,
    const std::function<void(const StepResult&)>& observe = nullptr);

// The scheduler's view of the ranks. Rank 0 runs on a thread of its own, so the
// caller waits for no device, and can give up on a step after `step_limit`.
class RankGroup final : public StepRunner {
 public:
  // `rank` is the leader's, and runs on `backend`.
  RankGroup(std::shared_ptr<Peers> peers, std::unique_ptr<Backend> backend,
            std::unique_ptr<Rank> rank, std::chrono::milliseconds step_limit);

  // Stops the followers.
  ~RankGroup() override;

  void Launch(const StepPlan& plan) override;
  absl::StatusOr<StepResult> Collect() override;
  absl::StatusOr<std::span<const Tree>> AwaitTrees() override;
  void Constrain(const StepMasks& masks) override;
  std::span<const Choice> scores() const override { return rank_->scores(); }
  double step_seconds() const override { return rank_->step_seconds(); }
  std::span<const DraftRecord> drafts() const override {
    return rank_->drafts();
  }
  absl::Status health() const override { return peers_->health(); }

 private:
  const std::shared_ptr<Peers> peers_;
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Rank> rank_;
  const std::chrono::milliseconds step_limit_;
  StepResult result_;  // Rank 0 writes it before its report; we read it after.
  std::jthread thread_;
};

}  // namespace kdtree
