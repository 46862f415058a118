#include "server/lifecycle.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <future>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/address.h"
#include "server/grpc/server.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/openai/server.h"
#include "server/speculation_name.h"
#include "server/stop_signals.h"
#include "server/systemd.h"

namespace kdtree {
namespace {

using Clock = std::chrono::steady_clock;

struct FrontEnds {
  int open_requests() const {
    return grpc->open_calls() + openai->open_requests();
  }

  std::unique_ptr<GrpcServer> grpc;
  std::unique_ptr<OpenAiServer> openai;
};

absl::StatusOr<FrontEnds> Listen(const ServerOptions& options) {
  FrontEnds servers;
  ASSIGN_OR_RETURN(servers.grpc, GrpcServer::Listen(options.grpc));
  ASSIGN_OR_RETURN(servers.openai, OpenAiServer::Listen(options.openai));
  const Access& access = options.grpc.access;
  spdlog::info("listening on {} (gRPC) and {}://{}; loading the model",
               servers.grpc->address(), access.tls ? "https" : "http",
               servers.openai->address());
  if (!access.tls && !IsLoopback(options.grpc.host)) {
    spdlog::warn(
        "without --ssl-certfile, keys and prompts cross the network in plain "
        "text");
  }
  return servers;
}

absl::StatusOr<std::unique_ptr<Engine>> Load(const StartEngine& start_engine,
                                             const EngineOptions& options,
                                             const StopSignals& signals) {
  Systemd systemd;
  auto engine = std::async(std::launch::async, start_engine, options);
  do {
    systemd.StillStarting();
    if (signals.Poll()) {
      spdlog::info("stopped while loading");
      std::_Exit(kExitStopped);
    }
  } while (engine.wait_for(Clock::duration(0)) != std::future_status::ready);
  return engine.get();
}

// Watches that the engine is idle or finishes steps, and while it does, tells
// systemd so.
class Watchdog {
 public:
  explicit Watchdog(const Engine& engine) : engine_(engine) {}

  // Not OK from when the engine fails. Call it often.
  const absl::Status& Check() {
    health_.Update(engine_.health());
    if (!health_.ok()) return health_;
    const EngineLoad load = engine_.load();
    const bool stepped = std::exchange(steps_, load.steps) != load.steps;
    // The scheduler times out a step, and can say which rank is behind. This
    // later limit is for when the scheduler itself is stuck.
    const std::chrono::seconds limit = 2 * engine_.info().step_timeout;
    if (stepped || load.waiting_requests + load.running_requests == 0) {
      last_progress_ = Clock::now();
      systemd_.StillWorking();
    } else if (Clock::now() - last_progress_ > limit) {
      health_ = absl::UnavailableError(absl::StrCat(
          "the scheduler has finished no step in ", limit.count(), " s"));
    }
    return health_;
  }

 private:
  const Engine& engine_;
  Systemd systemd_;
  absl::Status health_;
  int64_t steps_ = 0;
  Clock::time_point last_progress_ = Clock::now();
};

// Lets open calls finish, until the timeout or a second signal.
void Drain(FrontEnds& servers, std::chrono::seconds timeout,
           const StopSignals& signals, Watchdog& watchdog) {
  servers.grpc->Drain();
  servers.openai->Drain();
  Systemd::Stopping(timeout);
  spdlog::info("draining: {} open requests have {} s to finish",
               servers.open_requests(), timeout.count());
  const Clock::time_point deadline = Clock::now() + timeout;
  while (servers.open_requests() > 0 && watchdog.Check().ok()) {
    if (Clock::now() >= deadline || signals.Poll()) {
      spdlog::warn("cutting off {} open requests", servers.open_requests());
      return;
    }
  }
}

}  // namespace

int Fail(const absl::Status& error) {
  spdlog::error("{}", std::string(error.message()));
  const bool bad_setup = absl::IsInvalidArgument(error) ||
                         absl::IsNotFound(error) ||
                         absl::IsPermissionDenied(error);
  return bad_setup ? kExitBadSetup : kExitFailed;
}

int RunServer(const ServerOptions& options, const StartEngine& start_engine) {
  const StopSignals signals;
  StartLogging(options.log);

  absl::StatusOr<FrontEnds> listening = Listen(options);
  if (!listening.ok()) return Fail(listening.status());
  FrontEnds servers = *std::move(listening);

  auto loaded = Load(start_engine, options.engine, signals);
  if (!loaded.ok()) return Fail(loaded.status());
  Engine& engine = **loaded;
  engine.WatchSteps(std::bind_front(&Metrics::CountStep, &Metrics::Get()));
  servers.grpc->Serve(engine, options.served_model_name);
  servers.openai->Serve(engine, options.served_model_name);
  spdlog::info("ready on {}: {} on {}, speculation {}, context of {} tokens",
               servers.grpc->address(), options.served_model_name,
               engine.info().device, SpeculationName(engine.info().speculation),
               engine.info().max_model_len);
  Systemd::Ready();

  Watchdog watchdog(engine);
  while (watchdog.Check().ok()) {
    if (signals.Poll()) {
      Drain(servers, options.shutdown_timeout, signals, watchdog);
      break;
    }
  }
  servers = {};  // Before the engine, which their calls use.

  if (const absl::Status health = watchdog.Check(); !health.ok()) {
    spdlog::error("the engine failed: {}", std::string(health.message()));
    std::_Exit(kExitFailed);  // Freeing a broken device can hang.
  }
  spdlog::info("stopped");
  return kExitStopped;
}

}  // namespace kdtree
