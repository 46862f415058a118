#include "server/ranks/follower.h"

#include <spdlog/spdlog.h>

#include <cstdlib>
#include <functional>
#include <future>
#include <list>

#include "base/status.h"
#include "engine/start/placement.h"
#include "engine/start/self_check.h"
#include "engine/start/start.h"
#include "server/address.h"
#include "server/lifecycle.h"
#include "server/log.h"
#include "server/ranks/child.h"
#include "server/ranks/link.h"
#include "server/stop_signals.h"
#include "server/systemd.h"

namespace kdtree {
namespace {

struct Post {
  Shard shard;
  LinkOptions link;
};

absl::StatusOr<Post> FindPost(const EngineOptions& engine,
                              const RankOptions& options) {
  const auto post = [&](Shard shard, int port, const Secret& secret) {
    return Post{shard,
                {.host = options.master_addr,
                 .port = port,
                 .secret = secret,
                 .silence_limit = StepTimeout(engine)}};
  };
  if (const auto& assigned = options.assignment) {
    ASSIGN_OR_RETURN(const Secret secret, BecomeChild(*assigned));
    return post({assigned->rank, assigned->ranks}, assigned->leader_port,
                secret);
  }
  ASSIGN_OR_RETURN(const Secret secret, Secret::Read(options.secret_file));
  ASSIGN_OR_RETURN(const int ranks, ChooseRanks(engine));
  return post({ranks / engine.nnodes * options.node_rank, ranks},
              options.master_port, secret);
}

// The leader reports what a self-check finds, and then ends the group.
absl::Status Work(const ServerOptions& options, Peers& peers) {
  return options.self_check ? SelfCheck(options.engine, peers).status()
                            : Follow(options.engine, peers);
}

[[noreturn]] void Exit(const absl::Status& why) {
  if (absl::IsCancelled(why)) {
    spdlog::info("stopped");
    std::_Exit(kExitStopped);
  }
  std::_Exit(Fail(why));
}

}  // namespace

void RunFollower(const ServerOptions& options) {
  const StopSignals signals;
  StartLogging(options.log);
  const absl::StatusOr<Post> post = FindPost(options.engine, options.ranks);
  if (!post.ok()) Exit(post.status());
  const auto& [shard, link] = *post;
  const bool is_daemon = !options.ranks.assignment;

  Peers peers(shard);
  std::list<Child> children;
  if (is_daemon) {
    spdlog::info("following {} as rank {} of {}",
                 JoinHostPort(link.host, link.port), shard.rank, shard.ranks);
    children = StartChildren(options.ranks, options.engine.nnodes, link, peers);
  }
  const auto linked =
      std::async(std::launch::async, RunFollowerLink, link, std::ref(peers));
  const auto working =
      std::async(std::launch::async, Work, std::cref(options), std::ref(peers));

  // It serves no client, and the leader watches its load and its steps.
  Systemd systemd;
  if (is_daemon) Systemd::Ready();
  bool signalled = false;
  while (!signalled && peers.health().ok()) {
    if (is_daemon) systemd.StillWorking();
    signalled = signals.Poll() && is_daemon;
  }
  const absl::Status why =
      peers.Fail(absl::UnavailableError("it was stopped by a signal"));
  // Neither a leader that never came nor a stuck device may keep us.
  const auto deadline = std::chrono::steady_clock::now() + kFarewell / 2;
  linked.wait_until(deadline);
  working.wait_until(deadline);
  Exit(signalled ? absl::CancelledError() : why);
}

}  // namespace kdtree
