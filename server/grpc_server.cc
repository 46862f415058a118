#include "server/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/intake.h"
#include "server/limits.h"
#include "server/listen.h"
#include "server/proto_mapping.h"
#include "server/relay.h"
#include "server/request_record.h"
#include "server/validator.h"

namespace kdtree {
namespace {

using Bytes = grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;

// How long a stopping server lets clients take their last bytes and hang up.
constexpr std::chrono::milliseconds kLinger(250);

// Abseil and gRPC number their codes alike.
grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message())};
}

template <typename Message>
absl::StatusOr<Message> Parse(Bytes bytes) {
  Message message;
  if (!grpc::SerializationTraits<Message>::Deserialize(&bytes, &message).ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat(message.GetTypeName(),
                     ": is malformed, or has text that is not UTF-8"));
  }
  RETURN_IF_ERROR(RefuseUnknownFields(message));
  return message;
}

// Serialises `response` into `bytes`, or returns its error.
template <typename Message>
grpc::Status Serialize(const absl::StatusOr<Message>& response, Bytes& bytes) {
  if (!response.ok()) return ToGrpc(response.status());
  bytes.Clear();
  bool owned = false;
  return grpc::SerializationTraits<Message>::Serialize(*response, &bytes,
                                                       &owned);
}

grpc::Status Serialize(const absl::StatusOr<Delta>& delta, Bytes& bytes) {
  if (!delta.ok()) return ToGrpc(delta.status());
  return Serialize<v1::GenerateResponse>(ToProto(*delta), bytes);
}

// Empty if the client did not send it.
std::string Header(const Context& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

std::shared_ptr<RequestRecord> StartRecord(Context& context,
                                           const char* method) {
  auto record = std::make_shared<RequestRecord>(
      RequestRecord::Arrival{.protocol = "grpc",
                             .peer = context.peer(),
                             .route = method,
                             .id = Header(context, kRequestIdHeader)});
  context.AddInitialMetadata(kRequestIdHeader, record->id());
  return record;
}

// What Generate and Stream share. gRPC wants Finish exactly once, even after a
// cancel, and frees the call soon after. So only the relay's final Send
// finishes a call, and all else that would end it goes through the relay.
template <typename Reactor>
class GenerationCall : public Reactor {
 public:
  GenerationCall(Context& context, const char* method, Relay::Mode mode,
                 WorkerPool& senders, std::atomic<int>& open_calls)
      : context_(context),
        open_calls_(open_calls),
        record_(StartRecord(context, method)),
        relay_(std::make_shared<Relay>(
            mode, senders, std::bind_front(&GenerationCall::Send, this),
            record_)) {
    ++open_calls_;
  }

  const std::shared_ptr<Relay>& relay() const { return relay_; }

  // gRPC reports an expired deadline as a cancel too.
  void OnCancel() final {
    relay_->Cancel(std::chrono::system_clock::now() >= context_.deadline()
                       ? absl::DeadlineExceededError("the deadline passed")
                       : absl::CancelledError("the call was cancelled"));
  }

  void OnDone() final {
    record_->End();
    --open_calls_;
    delete this;
  }

 private:
  virtual void Send(const absl::StatusOr<Delta>& delta) = 0;

  const Context& context_;
  std::atomic<int>& open_calls_;
  const std::shared_ptr<RequestRecord> record_;
  const std::shared_ptr<Relay> relay_;
};

class GenerateCall final : public GenerationCall<grpc::ServerUnaryReactor> {
 public:
  GenerateCall(Context& context, WorkerPool& senders,
               std::atomic<int>& open_calls, Bytes& response)
      : GenerationCall(context, "Generate", Relay::Mode::kWhole, senders,
                       open_calls),
        response_(response) {}

 private:
  void Send(const absl::StatusOr<Delta>& delta) override {
    Finish(Serialize(delta, response_));
  }

  Bytes& response_;
};

class StreamCall final
    : public GenerationCall<grpc::ServerWriteReactor<Bytes>> {
 public:
  StreamCall(Context& context, WorkerPool& senders,
             std::atomic<int>& open_calls)
      : GenerationCall(context, "Stream", Relay::Mode::kStream, senders,
                       open_calls) {}

  void OnWriteDone(bool ok) override {
    // Sent may lead to Finish, but gRPC holds OnDone until this has returned.
    if (!ok) OnCancel();
    relay()->Sent();
  }

 private:
  void Send(const absl::StatusOr<Delta>& delta) override {
    const grpc::Status status = Serialize(delta, writing_);
    if (!status.ok()) {
      Finish(status);
    } else if (delta->finish) {
      StartWriteAndFinish(&writing_, {}, grpc::Status::OK);
    } else {
      StartWrite(&writing_);
    }
  }

  Bytes writing_;
};

absl::StatusOr<Request> ReadGenerateRequest(const Bytes& bytes,
                                            const Engine& engine) {
  ASSIGN_OR_RETURN(auto message, Parse<v1::GenerateRequest>(bytes));
  return Validate(FromProto(std::move(message)), engine);
}

// Every method takes bytes. With typed methods, gRPC would parse a request of
// any size on its own threads, and answer a malformed one with UNIMPLEMENTED.
using RawService = v1::Inference::WithRawCallbackMethod_Generate<
    v1::Inference::WithRawCallbackMethod_Stream<
        v1::Inference::WithRawCallbackMethod_Tokenize<
            v1::Inference::WithRawCallbackMethod_Detokenize<
                v1::Inference::WithRawCallbackMethod_GetModelInfo<
                    v1::Inference::Service>>>>>;

class InferenceService final : public RawService {
 public:
  explicit InferenceService(ApiKeys api_keys)
      : api_keys_(std::move(api_keys)) {}

  Intake& intake() { return intake_; }
  int open_generations() const { return open_generations_; }

  grpc::ServerUnaryReactor* Generate(Context* context, const Bytes* request,
                                     Bytes* response) override {
    auto* call = new GenerateCall(*context, intake_.senders(),
                                  open_generations_, *response);
    StartGeneration(*context, *request, call->relay());
    return call;
  }

  grpc::ServerWriteReactor<Bytes>* Stream(Context* context,
                                          const Bytes* request) override {
    auto* call = new StreamCall(*context, intake_.senders(), open_generations_);
    StartGeneration(*context, *request, call->relay());
    return call;
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const Bytes* request,
                                     Bytes* response) override {
    return Answer("Tokenize", context, request, response,
                  &InferenceService::ToTokens);
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const Bytes* request,
                                       Bytes* response) override {
    return Answer("Detokenize", context, request, response,
                  &InferenceService::ToText);
  }

  grpc::ServerUnaryReactor* GetModelInfo(Context* context, const Bytes* request,
                                         Bytes* response) override {
    return Answer("GetModelInfo", context, request, response,
                  &InferenceService::Describe);
  }

 private:
  // Every call comes through here, before its request is parsed or queued.
  absl::Status Admit(const Context& context, const Bytes& request,
                     std::function<void()> task) {
    // With TLS, a browser speaks HTTP/2 and so could reach this port too.
    if (!Header(context, "origin").empty()) {
      return absl::PermissionDeniedError(
          "origin: requests from web pages are refused");
    }
    RETURN_IF_ERROR(api_keys_.Check(Header(context, "authorization")));
    return intake_.Admit(request.Length(), std::move(task));
  }

  // A cancelled call may be gone before its turn, so the task has its own
  // reference to the bytes.
  void StartGeneration(const Context& context, const Bytes& bytes,
                       const std::shared_ptr<Relay>& relay) {
    const absl::Status admitted = Admit(context, bytes, [this, bytes, relay] {
      if (relay->ended()) return;
      absl::StatusOr<Request> request =
          ReadGenerateRequest(bytes, intake_.engine());
      if (!request.ok()) return relay->Cancel(request.status());
      relay->Start(intake_.engine(), *std::move(request));
    });
    if (!admitted.ok()) relay->Cancel(admitted);
  }

  // A unary call that needs no step of the engine.
  template <typename In, typename Out>
  grpc::ServerUnaryReactor* Answer(
      const char* name, Context* context, const Bytes* request, Bytes* response,
      absl::StatusOr<Out> (InferenceService::*method)(const In&) const) {
    grpc::ServerUnaryReactor* call = context->DefaultReactor();
    const auto finish = [call, record = StartRecord(*context, name)](
                            const grpc::Status& status) {
      record->NoteFailure(static_cast<absl::StatusCode>(status.error_code()));
      record->End();
      call->Finish(status);
    };
    const absl::Status admitted = Admit(*context, *request, [=, this] {
      if (context->IsCancelled()) return finish(grpc::Status::CANCELLED);
      const absl::StatusOr<In> in = Parse<In>(*request);
      finish(in.ok() ? Serialize((this->*method)(*in), *response)
                     : ToGrpc(in.status()));
    });
    if (!admitted.ok()) finish(ToGrpc(admitted));
    return call;
  }

  absl::StatusOr<v1::TokenizeResponse> ToTokens(
      const v1::TokenizeRequest& request) const {
    ASSIGN_OR_RETURN(
        const std::vector<int32_t> ids,
        request.has_chat()
            ? TokenizeChat(FromProto(request.chat()), intake_.engine())
            : TokenizePrompt(request.prompt(), intake_.engine()));
    v1::TokenizeResponse response;
    response.mutable_token_ids()->Add(ids.begin(), ids.end());
    return response;
  }

  absl::StatusOr<v1::DetokenizeResponse> ToText(
      const v1::DetokenizeRequest& request) const {
    const auto& ids = request.token_ids();
    v1::DetokenizeResponse response;
    ASSIGN_OR_RETURN(
        *response.mutable_text(),
        DetokenizeIds({ids.data(), ids.data() + ids.size()}, intake_.engine()));
    return response;
  }

  absl::StatusOr<v1::GetModelInfoResponse> Describe(
      const v1::GetModelInfoRequest& /*request*/) const {
    return DescribeModel(intake_.model_name(), intake_.engine());
  }

  const ApiKeys api_keys_;
  std::atomic<int> open_generations_ = 0;
  Intake intake_;
};

void LimitClients(grpc::ServerBuilder& builder) {
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxGrpcBufferBytes));
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                             kMaxCallsPerConnection);
  const auto set_time = [&](const char* name, std::chrono::milliseconds time) {
    builder.AddChannelArgument(name, static_cast<int>(time.count()));
  };
  set_time(GRPC_ARG_MAX_CONNECTION_IDLE_MS, kGrpcIdleTimeout);
  set_time(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, kClientTimeout);
  set_time(GRPC_ARG_KEEPALIVE_TIME_MS, kClientTimeout);
  set_time(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kClientTimeout);
}

void SetHealth(grpc::Server& server, bool serving) {
  for (const char* service : {"", v1::Inference::service_full_name()}) {
    server.GetHealthCheckService()->SetServingStatus(service, serving);
  }
}

}  // namespace

struct GrpcServer::Parts {
  explicit Parts(const ApiKeys& api_keys) : service(api_keys) {}

  InferenceService service;
  std::unique_ptr<grpc::Server> server;
  std::string address;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Listen(
    const GrpcOptions& options) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  auto parts = std::make_unique<Parts>(options.access.keys);
  const std::string wanted = JoinHostPort(options.host, options.port);
  int port = 0;
  grpc::ServerBuilder builder;
  AddPort(builder, wanted, kMaxRequestBytes, port, options.access.tls);
  LimitClients(builder);
  builder.RegisterService(&parts->service);
  parts->server = builder.BuildAndStart();
  if (parts->server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", wanted,
        ": the port is in use or reserved (--grpc-port), or the address is not "
        "this machine's (--host)"));
  }
  SetHealth(*parts->server, /*serving=*/false);
  parts->address = JoinHostPort(options.host, port);
  return std::unique_ptr<GrpcServer>(new GrpcServer(std::move(parts)));
}

GrpcServer::GrpcServer(std::unique_ptr<Parts> parts)
    : parts_(std::move(parts)) {}

GrpcServer::~GrpcServer() {
  Drain();
  parts_->server->Shutdown(std::chrono::system_clock::now() + kLinger);
}

const std::string& GrpcServer::address() const { return parts_->address; }

void GrpcServer::Serve(Engine& engine, std::string model_name) {
  parts_->service.intake().Open(engine, std::move(model_name));
  SetHealth(*parts_->server, /*serving=*/true);
}

void GrpcServer::Drain() {
  SetHealth(*parts_->server, /*serving=*/false);
  parts_->service.intake().Close();
}

int GrpcServer::open_generations() const {
  return parts_->service.open_generations();
}

}  // namespace kdtree
