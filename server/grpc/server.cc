#include "server/grpc/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/address.h"
#include "server/grpc/acceptor.h"
#include "server/grpc/listen.h"
#include "server/grpc/service.h"
#include "server/limits.h"

namespace kdtree {
namespace {

// How long a stopping server lets clients take their last bytes and hang up.
constexpr std::chrono::milliseconds kLinger(250);

void LimitClients(grpc::ServerBuilder& builder, const GrpcOptions& options) {
  LimitMessages(builder, kMaxRequestBytes);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxGrpcBufferBytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                             kMaxCallsPerConnection);
  const auto set_time = [&](const char* name, std::chrono::milliseconds time) {
    builder.AddChannelArgument(name, static_cast<int>(time.count()));
  };
  set_time(GRPC_ARG_MAX_CONNECTION_IDLE_MS, options.idle_timeout);
  set_time(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, options.client_timeout);
  set_time(GRPC_ARG_KEEPALIVE_TIME_MS, options.client_timeout);
  set_time(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, options.client_timeout);
  set_time(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
           options.min_ping_interval);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
}

void SetHealth(grpc::Server& server, bool serving) {
  for (const char* service : {"", v1::Inference::service_full_name()}) {
    server.GetHealthCheckService()->SetServingStatus(service, serving);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Listen(
    const GrpcOptions& options) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  auto acceptor = Acceptor::Listen(options.host, options.port);
  if (!acceptor.ok()) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", JoinHostPort(options.host, options.port),
        " (--host, --grpc-port): ", acceptor.status().message()));
  }
  auto service = std::make_unique<InferenceService>(options.access.keys,
                                                    options.client_timeout);

  grpc::ServerBuilder builder;
  using Inlet = grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<Inlet> inlet =
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::
              FROM_FD,
          Credentials(options.access.tls));
  LimitClients(builder, options);
  builder.RegisterService(service.get());
  std::unique_ptr<grpc::Server> started = builder.BuildAndStart();
  if (started == nullptr) {
    return absl::UnavailableError("gRPC cannot start its server");
  }
  SetHealth(*started, /*serving=*/false);

  std::unique_ptr<GrpcServer> server(new GrpcServer);
  server->service_ = std::move(service);
  server->server_ = std::move(started);
  server->acceptor_ = *std::move(acceptor);
  server->address_ = JoinHostPort(options.host, server->acceptor_->port());
  server->acceptor_->Start(options.max_connections, [inlet](int socket) {
    Inlet::NewConnectionParameters connection = {.fd = socket};
    inlet->HandleNewConnection(&connection);
  });
  return server;
}

GrpcServer::GrpcServer() = default;

GrpcServer::~GrpcServer() {
  Drain();
  acceptor_.reset();
  server_->Shutdown(std::chrono::system_clock::now() + kLinger);
}

void GrpcServer::Serve(Engine& engine, std::string model_name) {
  service_->intake().Open(engine, std::move(model_name));
  SetHealth(*server_, /*serving=*/true);
}

void GrpcServer::Drain() {
  SetHealth(*server_, /*serving=*/false);
  service_->intake().Close();
}

int GrpcServer::open_calls() const { return service_->open_calls(); }

}  // namespace kdtree
