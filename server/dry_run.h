// kdtree-server --dry-run.
#pragma once

#include "server/options.h"

namespace kdtree {

// Prints the plan, or why there is none, and returns the exit status.
int RunDryRun(const ServerOptions& options);

}  // namespace kdtree
