#include "server/dry_run.h"

#include <iostream>

#include "engine/dry_run.h"

namespace kdtree {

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

}  // namespace kdtree
