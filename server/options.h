#pragma once

#include <chrono>
#include <string>

#include "engine/options.h"
#include "server/grpc_server.h"
#include "server/log.h"
#include "server/openai/server.h"
#include "server/ranks/options.h"

namespace kdtree {

struct ServerOptions {
  EngineOptions engine;
  GrpcOptions grpc;
  OpenAiOptions openai;
  RankOptions ranks;
  LogOptions log;
  bool self_check = false;
  bool dry_run = false;
  double gpu_memory = 95;  // GiB, for a dry run: an RTX PRO 6000's.
  std::string served_model_name;
  // Within the 30 seconds that Kubernetes allows by default.
  std::chrono::seconds shutdown_timeout{25};
};

// The exit statuses of kdtree-server.
inline constexpr int kExitStopped = 0;
inline constexpr int kExitFailed = 1;    // A restart may help.
inline constexpr int kExitBadSetup = 2;  // The flags or the files must change.

}  // namespace kdtree
