#include "server/ranks/leader.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <future>

#include "base/status.h"
#include "engine/start/placement.h"
#include "engine/start/start.h"
#include "server/address.h"
#include "server/lifecycle.h"

namespace kdtree {
namespace {

// A call into a driver or a file system cannot be interrupted. So if `work`
// outlasts the group by `patience`, this ends the process.
template <typename Result>
Result Supervise(std::future<Result> work, const EngineOptions& options,
                 Peers& peers, std::chrono::milliseconds patience) {
  const auto ends_within = [&](std::chrono::milliseconds time) {
    return work.wait_for(time) == std::future_status::ready;
  };
  while (!ends_within(std::chrono::milliseconds(100))) {
    // Later than a rank's own wait, which can tell who is behind.
    const absl::Status health =
        peers.CheckProgress(options.startup_timeout + kFarewell);
    if (health.ok() || ends_within(patience)) continue;
    std::_Exit(Fail(health));
  }
  return work.get();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Leader::StartEngine(
    const EngineOptions& options) {
  ASSIGN_OR_RETURN(const int ranks, ChooseRanks(options));
  const bool processes =
      UsesGpu(options) || options.nnodes > 1 || options_.process_per_rank;
  if (ranks == 1 || !processes) return Engine::Start(options);

  RETURN_IF_ERROR(Summon(options, ranks));
  absl::StatusOr<std::unique_ptr<Engine>> engine =
      Supervise(std::async(std::launch::async, Lead, options, peers_), options,
                *peers_, kFarewell);
  if (!engine.ok()) Dismiss();  // So that the cause comes last in the log.
  return engine;
}

absl::StatusOr<Findings> Leader::SelfCheck(const EngineOptions& options) {
  ASSIGN_OR_RETURN(const int ranks, ChooseRanks(options));
  if (ranks == 1) {
    peers_ = std::make_shared<Peers>(Shard{});
  } else {
    RETURN_IF_ERROR(Summon(options, ranks));
  }
  // Its report is worth the wait for a device to time out.
  absl::StatusOr<Findings> findings =
      Supervise(std::async(std::launch::async, kdtree::SelfCheck, options,
                           std::ref(*peers_)),
                options, *peers_, 2 * StepTimeout(options));
  Dismiss();
  return findings;
}

absl::Status Leader::Summon(const EngineOptions& options, int ranks) {
  LinkOptions link = {.host = options_.master_addr,
                      .secret = Secret(RandomToken()),
                      .silence_limit = StepTimeout(options)};
  if (options.nnodes > 1) {
    link.port = options_.master_port;
    ASSIGN_OR_RETURN(link.secret, Secret::Read(options_.secret_file));
  }
  peers_ = std::make_shared<Peers>(Shard{.rank = 0, .ranks = ranks});
  ASSIGN_OR_RETURN(link_, LeaderLink::Listen(link, *peers_));
  link.port = link_->port();
  spdlog::info("leading {} ranks from {}", ranks,
               JoinHostPort(link.host, link.port));
  children_ = StartChildren(options_, options.nnodes, link, *peers_);
  return absl::OkStatus();
}

void Leader::Dismiss() {
  link_.reset();
  children_.clear();
}

}  // namespace kdtree
