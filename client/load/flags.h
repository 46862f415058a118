#pragma once

#include "client/load/bench.h"

namespace CLI {
class App;
}

namespace kdtree::load {

// REQUIRES: `command` has the flag --target.
void AddBenchFlags(CLI::App& command, BenchOptions& options);

}  // namespace kdtree::load
