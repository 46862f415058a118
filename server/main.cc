#include <iostream>
#include <string>
#include <variant>

#include "engine/start/dry_run.h"
#include "server/flags.h"
#include "server/lifecycle.h"
#include "server/ranks/follower.h"
#include "server/ranks/leader.h"
#include "server/self_check.h"

namespace kdtree {
namespace {

// Prints the plan, or why there is none, and returns the exit status.
int RunDryRun(const ServerOptions& options) {
  const absl::StatusOr<std::string> plan =
      DryRun(options.engine, options.gpu_memory);
  if (!plan.ok()) {
    std::cerr << "Cannot be served: " << plan.status().message() << '\n';
    return kExitBadSetup;
  }
  std::cout << *plan;
  return kExitStopped;
}

}  // namespace
}  // namespace kdtree

int main(int argc, char** argv) {
  const auto flags = kdtree::ParseFlags(argc, argv);
  const auto* options = std::get_if<kdtree::ServerOptions>(&flags);
  if (options == nullptr) return *std::get_if<int>(&flags);
  if (options->dry_run) return kdtree::RunDryRun(*options);
  if (!options->ranks.leads()) kdtree::RunFollower(*options);

  kdtree::Leader leader(options->ranks);
  if (options->self_check) return kdtree::RunSelfCheck(options->engine, leader);
  return kdtree::RunServer(*options, [&](const kdtree::EngineOptions& engine) {
    return leader.StartEngine(engine);
  });
}
