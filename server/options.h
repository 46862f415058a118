#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/tls.h"
#include "engine/options.h"
#include "server/grpc/server.h"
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

// The flags from which each protocol's Access is made.
struct AccessFlags {
  TlsFiles tls;
  std::optional<std::string> key_file;
  bool allow_unauthenticated = false;
};

// Takes `options` as the flags have set them. Checks those that depend on each
// other, finds the models' folders, and reads the keys and certificates.
absl::Status CompleteOptions(const AccessFlags& access,
                             absl::FunctionRef<bool(const char* flag)> given,
                             ServerOptions& options);

// The exit statuses of kdtree-server.
inline constexpr int kExitStopped = 0;
inline constexpr int kExitFailed = 1;    // A restart may help.
inline constexpr int kExitBadSetup = 2;  // The flags or the files must change.

}  // namespace kdtree
