#include "client/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kdtree/v1/inference.grpc.pb.h"

namespace kdtree {
namespace {

using Stub = v1::Inference::Stub;

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& target,
                                           const std::optional<Tls>& tls) {
  grpc::ChannelArguments arguments;
  // A long answer with log-probabilities passes the default of 4 MiB.
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise $http_proxy would capture even calls to this machine.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto credentials =
      tls ? grpc::SslCredentials({.pem_root_certs = tls->authorities,
                                  .pem_private_key = tls->key,
                                  .pem_cert_chain = tls->certificates})
          : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

}  // namespace

class Client::Connection {
 public:
  Connection(const std::string& target, std::string api_key,
             const std::optional<Tls>& tls)
      : target_(target),
        api_key_(std::move(api_key)),
        channel_(OpenChannel(target, tls)),
        stub_(channel_) {}

  Stub& stub() { return stub_; }

  void AddKey(grpc::ClientContext& context) const {
    if (api_key_.empty()) return;
    context.AddMetadata("authorization", "Bearer " + api_key_);
  }

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request) {
    grpc::ClientContext context;
    AddKey(context);
    Response response;
    RETURN_IF_ERROR(Explain((stub_.*method)(&context, request, &response)));
    return response;
  }

  // UNAVAILABLE comes both from a server that is not ready and from gRPC when
  // there is no server. Only the first explains itself.
  absl::Status Explain(const grpc::Status& status) const {
    if (status.error_code() == grpc::StatusCode::UNAVAILABLE &&
        channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY) {
      return absl::UnavailableError(
          absl::StrCat("no connection to a server at ", target_, " (",
                       status.error_message(), ")"));
    }
    return {static_cast<absl::StatusCode>(status.error_code()),
            status.error_message()};
  }

 private:
  const std::string target_;
  const std::string api_key_;
  const std::shared_ptr<grpc::Channel> channel_;
  Stub stub_;
};

Client::Client(const std::string& target, const std::string& api_key,
               const std::optional<Tls>& tls)
    : connection_(std::make_unique<Connection>(target, api_key, tls)) {}

Client::~Client() = default;

absl::StatusOr<v1::GenerateResponse> Client::Generate(
    const v1::GenerateRequest& request) const {
  return connection_->Call(&Stub::Generate, request);
}

absl::Status Client::Stream(
    const v1::GenerateRequest& request,
    const std::function<absl::Status(const v1::GenerateResponse&)>& on_delta,
    std::optional<std::chrono::milliseconds> timeout) const {
  grpc::ClientContext context;
  if (timeout)
    context.set_deadline(std::chrono::system_clock::now() + *timeout);
  connection_->AddKey(context);
  const auto reader = connection_->stub().Stream(&context, request);
  absl::Status handled;
  // Finish may be called only once Read has failed, even after a cancel.
  for (v1::GenerateResponse delta; reader->Read(&delta);) {
    if (!handled.ok()) continue;
    handled = on_delta(delta);
    if (!handled.ok()) context.TryCancel();
  }
  const grpc::Status ending = reader->Finish();
  return handled.ok() ? connection_->Explain(ending) : handled;
}

absl::StatusOr<v1::TokenizeResponse> Client::Tokenize(
    const v1::TokenizeRequest& request) const {
  return connection_->Call(&Stub::Tokenize, request);
}

absl::StatusOr<v1::DetokenizeResponse> Client::Detokenize(
    const v1::DetokenizeRequest& request) const {
  return connection_->Call(&Stub::Detokenize, request);
}

absl::StatusOr<v1::GetModelInfoResponse> Client::GetModelInfo() const {
  return connection_->Call(&Stub::GetModelInfo, v1::GetModelInfoRequest());
}

}  // namespace kdtree
