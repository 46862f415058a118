#pragma once

#include <list>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/start/self_check.h"
#include "engine/step/peers.h"
#include "server/ranks/child.h"
#include "server/ranks/link.h"
#include "server/ranks/options.h"

namespace kdtree {

// Rank 0's hold on the other processes. Destroying it stops them.
class Leader {
 public:
  explicit Leader(RankOptions options) : options_(std::move(options)) {}
  ~Leader() { Dismiss(); }

  // Starts this machine's followers, waits for those of the others, and loads
  // the model on all. Call it once, and destroy the engine before this. It ends
  // the process if another rank fails and our own load cannot be interrupted.
  absl::StatusOr<std::unique_ptr<Engine>> StartEngine(
      const EngineOptions& options);

  // Instead of StartEngine: has every rank check its device, and dismisses
  // them.
  absl::StatusOr<Findings> SelfCheck(const EngineOptions& options);

 private:
  absl::Status Summon(const EngineOptions& options, int ranks);
  void Dismiss();

  const RankOptions options_;
  std::shared_ptr<Peers> peers_;
  std::unique_ptr<LeaderLink> link_;
  std::list<Child> children_;
};

}  // namespace kdtree
