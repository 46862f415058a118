#include "server/grpc/service.h"

#include <grpcpp/alarm.h>

#include <functional>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/grpc/proto_mapping.h"
#include "server/request/constraints.h"
#include "server/request/record.h"
#include "server/request/relay.h"
#include "server/request/validator.h"

namespace kdtree {
namespace {

using Bytes = grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;
using Shared = InferenceService::Shared;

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

// Empty if the client did not send it.
std::string Header(const Context& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

// Takes one request, and answers it. To gRPC every call is a two-way stream of
// bytes, which looks the same on the wire. Otherwise gRPC would buffer a
// stranger's request before we saw its key, keep it until the call ended, parse
// it on its own threads, and answer a malformed one with UNIMPLEMENTED.
class Call : public grpc::ServerBidiReactor<Bytes, Bytes> {
 public:
  Call(Shared& shared, Context& context, const char* method)
      : shared_(shared),
        context_(context),
        record_(std::make_shared<RequestRecord>(
            RequestRecord::Arrival{.protocol = "grpc",
                                   .peer = context.peer(),
                                   .route = method,
                                   .id = Header(context, kRequestIdHeader)})) {
    ++shared_.open_calls;
    context.AddInitialMetadata(kRequestIdHeader, record_->id());
  }

  // The call owns itself until gRPC is done with it.
  void Begin(std::shared_ptr<Call> self) {
    self_ = std::move(self);
    const absl::Status allowed = CheckClient();
    if (!allowed.ok()) return Refuse(allowed);
    patience_.Set(std::chrono::system_clock::now() + shared_.client_timeout,
                  [weak = std::weak_ptr(self_)](bool /*expired*/) {
                    if (const auto call = weak.lock()) call->StopWaiting();
                  });
    StartRead(&request_);
  }

  // The call may finish meanwhile, but gRPC holds OnDone until this returns.
  void OnReadDone(bool ok) final {
    if (!waiting_.exchange(false)) return;
    if (!ok) return Refuse(WhyCancelled());
    const absl::Status admitted =
        intake().RunReader(request_.Length(), Reader(request_));
    request_.Clear();
    if (!admitted.ok()) Refuse(admitted);
  }

  void OnDone() final {
    record_->End();
    --shared_.open_calls;
    self_.reset();
  }

 protected:
  Intake& intake() const { return shared_.intake; }
  const Context& context() const { return context_; }
  const std::shared_ptr<RequestRecord>& record() const { return record_; }

  // gRPC reports an expired deadline as a cancel too.
  absl::Status WhyCancelled() const {
    return std::chrono::system_clock::now() >= context_.deadline()
               ? absl::DeadlineExceededError("the deadline passed")
               : absl::CancelledError("the call was cancelled");
  }

  // gRPC wants one of these to finish the call exactly once, even after a
  // cancel, and frees the call soon after.
  void Fail(const absl::Status& error) {
    record_->NoteFailure(error.code());
    // Abseil and gRPC number their codes alike.
    Finish({static_cast<grpc::StatusCode>(error.code()),
            std::string(error.message())});
  }

  template <typename Message>
  void Write(const Message& message, bool last) {
    writing_.Clear();
    bool owned = false;
    if (!grpc::SerializationTraits<Message>::Serialize(message, &writing_,
                                                       &owned)
             .ok()) {
      Fail(absl::InternalError("the answer cannot be serialised"));
    } else if (last) {
      StartWriteAndFinish(&writing_, {}, grpc::Status::OK);
    } else {
      StartWrite(&writing_);
    }
  }

 private:
  // Just one of these runs: the task that reads `request`, or Refuse.
  virtual std::function<void()> Reader(const Bytes& request) = 0;
  virtual void Refuse(const absl::Status& why) = 0;

  void StopWaiting() {
    if (!waiting_.exchange(false)) return;
    Refuse(absl::DeadlineExceededError("the request did not arrive in time"));
  }

  absl::Status CheckClient() const {
    // With TLS, a browser speaks HTTP/2 and so could reach this port too.
    if (!Header(context_, "origin").empty()) {
      return absl::PermissionDeniedError(
          "origin: requests from web pages are refused");
    }
    return shared_.api_keys.Check(Header(context_, "authorization"));
  }

  Shared& shared_;
  const Context& context_;
  const std::shared_ptr<RequestRecord> record_;
  std::shared_ptr<Call> self_;
  std::atomic<bool> waiting_ = true;  // For the request.
  grpc::Alarm patience_;
  Bytes request_;
  Bytes writing_;
};

absl::Status ReadAndStart(const Bytes& bytes, Intake& intake,
                          const std::shared_ptr<Relay>& relay) {
  ASSIGN_OR_RETURN(auto message, Parse<v1::GenerateRequest>(bytes));
  Engine& engine = intake.engine();
  ClientRequest asked = FromProto(std::move(message));
  const bool compiles = NeedsCompiling(asked, asked.prompt, engine);
  auto validate = [&engine, relay, asked = std::move(asked)]() mutable {
    if (relay->ended()) return;
    absl::StatusOr<Request> request = Validate(std::move(asked), engine);
    if (!request.ok()) return relay->Cancel(request.status());
    relay->Start(engine, *std::move(request));
  };
  return intake.RunValidator(compiles, bytes.Length(), std::move(validate));
}

// Generate and Stream. Only the relay's final Send finishes the call, and all
// else that would end it goes through the relay.
class GenerationCall final : public Call {
 public:
  GenerationCall(Shared& shared, Context& context, const char* method,
                 Relay::Mode mode)
      : Call(shared, context, method),
        relay_(std::make_shared<Relay>(
            mode, intake().senders(),
            std::bind_front(&GenerationCall::Send, this), record())) {}

  void OnCancel() override { Refuse(WhyCancelled()); }

  void OnWriteDone(bool ok) override {
    if (!ok) OnCancel();
    relay_->Sent();
  }

 private:
  // A cancelled call may be gone before the task has its turn.
  std::function<void()> Reader(const Bytes& bytes) override {
    return [&intake = intake(), bytes, relay = relay_] {
      if (relay->ended()) return;
      const absl::Status started = ReadAndStart(bytes, intake, relay);
      if (!started.ok()) relay->Cancel(started);
    };
  }

  void Refuse(const absl::Status& why) override { relay_->Cancel(why); }

  void Send(const absl::StatusOr<Delta>& delta) {
    if (!delta.ok()) return Fail(delta.status());
    Write(ToProto(*delta), /*last=*/delta->finish.has_value());
  }

  const std::shared_ptr<Relay> relay_;
};

// A call that needs no step of the engine.
template <typename In, typename Out>
class QuickCall final : public Call {
 public:
  using Answer = absl::StatusOr<Out> (*)(const In&, const Intake&);

  QuickCall(Shared& shared, Context& context, const char* method, Answer answer)
      : Call(shared, context, method), answer_(answer) {}

 private:
  std::function<void()> Reader(const Bytes& bytes) override {
    return [this, bytes] {
      if (context().IsCancelled()) return Fail(WhyCancelled());
      const absl::StatusOr<In> in = Parse<In>(bytes);
      const absl::StatusOr<Out> out =
          in.ok() ? answer_(*in, intake()) : in.status();
      out.ok() ? Write(*out, /*last=*/true) : Fail(out.status());
    };
  }

  void Refuse(const absl::Status& why) override { Fail(why); }

  const Answer answer_;
};

absl::StatusOr<v1::TokenizeResponse> ToTokens(
    const v1::TokenizeRequest& request, const Intake& intake) {
  ASSIGN_OR_RETURN(
      const std::vector<int32_t> ids,
      request.has_chat()
          ? TokenizeChat(FromProto(request.chat()), intake.engine())
          : TokenizePrompt(request.prompt(), intake.engine()));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Add(ids.begin(), ids.end());
  return response;
}

absl::StatusOr<v1::DetokenizeResponse> ToText(
    const v1::DetokenizeRequest& request, const Intake& intake) {
  const auto& ids = request.token_ids();
  v1::DetokenizeResponse response;
  ASSIGN_OR_RETURN(
      *response.mutable_text(),
      DetokenizeIds({ids.data(), ids.data() + ids.size()}, intake.engine()));
  return response;
}

absl::StatusOr<v1::GetModelInfoResponse> Describe(
    const v1::GetModelInfoRequest& /*request*/, const Intake& intake) {
  return DescribeModel(intake.model_name(), intake.engine());
}

}  // namespace

InferenceService::InferenceService(ApiKeys api_keys,
                                   std::chrono::milliseconds client_timeout)
    : shared_{.api_keys = std::move(api_keys),
              .client_timeout = client_timeout} {
  const auto add_quick =
      [this]<typename In, typename Out>(
          const char* method,
          absl::StatusOr<Out> (*answer)(const In&, const Intake&)) {
        Add<QuickCall<In, Out>>(method, answer);
      };
  Add<GenerationCall>("Generate", Relay::Mode::kWhole);
  Add<GenerationCall>("Stream", Relay::Mode::kStream);
  add_quick("Tokenize", ToTokens);
  add_quick("Detokenize", ToText);
  add_quick("GetModelInfo", Describe);
}

// Registers a two-way method as gRPC's generated code does.
template <typename Kind, typename Argument>
void InferenceService::Add(const char* method, Argument argument) {
  namespace rpc = grpc::internal;
  const int index = static_cast<int>(paths_.size());
  paths_.push_back(
      absl::StrCat("/", v1::Inference::service_full_name(), "/", method));
  AddMethod(new rpc::RpcServiceMethod(paths_.back().c_str(),
                                      rpc::RpcMethod::BIDI_STREAMING, nullptr));
  MarkMethodRawCallback(
      index,
      new rpc::CallbackBidiHandler<Bytes, Bytes>([=, this](Context* context) {
        const auto call =
            std::make_shared<Kind>(shared_, *context, method, argument);
        call->Begin(call);
        return call.get();
      }));
}

}  // namespace kdtree
