// The life of the daemon: listen, load, serve, drain.
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "server/options.h"

namespace kdtree {

using StartEngine = std::function<absl::StatusOr<std::unique_ptr<Engine>>(
    const EngineOptions&)>;

// Logs why the server cannot go on, and returns the exit status for that.
int Fail(const absl::Status& error);

// Serves until SIGTERM or SIGINT, and returns the exit status. It ends the
// process itself where the engine cannot be waited for: on a signal while
// loading, and after a failed step.
//
// REQUIRES: the process has no other thread yet, so that all will inherit the
// signal mask.
int RunServer(const ServerOptions& options, const StartEngine& start_engine);

}  // namespace kdtree
