#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "server/access.h"
#include "server/limits.h"

namespace grpc {
class Server;
}  // namespace grpc

namespace kdtree {

class Acceptor;
class InferenceService;

struct GrpcOptions {
  std::string host = "127.0.0.1";
  int port = 50051;  // 0 picks a free one.
  Access access;     // Health and reflection need no key.
  size_t max_connections = kMaxGrpcConnections;
  std::chrono::milliseconds client_timeout = kClientTimeout;
  std::chrono::milliseconds idle_timeout = kGrpcIdleTimeout;
  // Between a client's keepalive pings. gRPC's own five minutes would end a
  // long Generate, in which no data flows.
  std::chrono::milliseconds min_ping_interval = std::chrono::seconds(5);
};

// kdtree.v1.Inference, with the standard health and reflection services. It
// listens before there is an engine, so that a taken port is found before the
// weights load. Outside Serve..Drain, health is NOT_SERVING and calls get
// UNAVAILABLE.
class GrpcServer {
 public:
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Listen(
      const GrpcOptions& options);

  // Cancels the calls that are still open, and waits for them to end.
  ~GrpcServer();

  // HOST:PORT, with the port that was bound.
  const std::string& address() const { return address_; }

  // Call once. `engine` must outlive the server.
  void Serve(Engine& engine, std::string model_name);

  // Refuses new calls from now on. Open ones carry on.
  void Drain();

  // Calls of the inference service that have not ended.
  int open_calls() const;

 private:
  GrpcServer();

  std::unique_ptr<InferenceService> service_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Acceptor> acceptor_;
  std::string address_;
};

}  // namespace kdtree
