#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "client/client.h"
#include "engine/text/tokenizer.h"
#include "kdtree/v1/inference.grpc.pb.h"
#include "server/grpc/server.h"
#include "server/limits.h"
#include "tests/server/fake_engine.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::ElementsAre;
using Code = absl::StatusCode;
using Clock = std::chrono::system_clock;

v1::GenerateRequest IdsRequest() {
  v1::GenerateRequest request;
  request.mutable_prompt_ids()->add_ids(1);
  return request;
}

absl::Status Ignore(const v1::GenerateResponse&) { return absl::OkStatus(); }

class GrpcServerTest : public testing::Test {
 protected:
  void Listen() {
    ASSERT_OK_AND_ASSIGN(server_, GrpcServer::Listen({.port = 0}));
    client_ = std::make_unique<Client>(server_->address());
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    channel_ = grpc::CreateCustomChannel(
        server_->address(), grpc::InsecureChannelCredentials(), arguments);
    stub_ = v1::Inference::NewStub(channel_);
  }

  void SetUp() override {
    Listen();
    server_->Serve(engine_, "fake-model");
  }

  void AnswerAtOnce() {
    engine_.on_submit = [this](RequestId id) {
      engine_.Emit(id, LastDelta("ok"));
    };
  }

  std::future<absl::StatusOr<v1::GenerateResponse>> GenerateAsync(
      const v1::GenerateRequest& request = IdsRequest()) {
    return std::async(std::launch::async,
                      [=, this] { return client_->Generate(request); });
  }

  // A unary call with any bytes for a request.
  absl::StatusOr<std::string> CallRaw(const std::string& method,
                                      const std::string& request) {
    const grpc::Slice slice(request);
    const grpc::ByteBuffer in(&slice, 1);
    grpc::ByteBuffer out;
    grpc::ClientContext context;
    std::promise<grpc::Status> done;
    grpc::GenericStub(channel_).UnaryCall(
        &context, method, {}, &in, &out,
        [&done](const grpc::Status& status) { done.set_value(status); });
    if (const grpc::Status status = done.get_future().get(); !status.ok()) {
      return absl::Status(static_cast<Code>(status.error_code()),
                          status.error_message());
    }
    grpc::Slice whole;
    EXPECT_TRUE(out.DumpToSingleSlice(&whole).ok());
    return std::string(whole.begin(), whole.end());
  }

  // A HealthCheckResponse is one enum, in field 1, where 1 means SERVING.
  bool Healthy() {
    return CallRaw("/grpc.health.v1.Health/Check", "").value() == "\x08\x01";
  }

  FakeEngine engine_;
  std::unique_ptr<GrpcServer> server_;
  std::unique_ptr<Client> client_;
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

TEST_F(GrpcServerTest, EveryRequestFieldReachesTheEngine) {
  AnswerAtOnce();
  v1::GenerateRequest request;
  request.set_prompt("hi");
  request.mutable_sampling()->set_temperature(0);
  request.mutable_sampling()->set_top_p(0.25f);
  request.mutable_sampling()->set_top_k(0);
  request.mutable_sampling()->set_seed(0);
  request.set_max_tokens(5);
  request.add_stop("END");
  request.add_stop_token_ids(7);
  request.set_ignore_eos(true);
  request.set_logprobs(0);
  request.set_disable_speculation(true);
  request.set_cache_salt("tenant");
  ASSERT_OK(client_->Generate(request));

  const Request got = engine_.AwaitRequest(0);
  EXPECT_THAT(got.prompt, ElementsAre('h', 'i'));
  EXPECT_EQ(got.sampling.temperature, 0);
  EXPECT_EQ(got.sampling.top_p, 0.25f);
  EXPECT_EQ(got.sampling.top_k, 0);
  EXPECT_EQ(got.sampling.seed, 0);
  EXPECT_EQ(got.max_tokens, 5);
  EXPECT_THAT(got.stop, ElementsAre("END"));
  EXPECT_THAT(got.stop_token_ids, ElementsAre(7));
  EXPECT_TRUE(got.ignore_eos);
  EXPECT_EQ(got.logprobs, 0);
  EXPECT_TRUE(got.disable_speculation);
  EXPECT_EQ(got.cache_salt, "tenant");
}

TEST_F(GrpcServerTest, Scenario2_5_TheUnaryAnswerIsTheStreamJoined) {
  const std::vector<Delta> deltas = {
      {.text = "a", .token_ids = {1}, .logprobs = {{{1, -1}, {{9, -0.5f}}}}},
      {.token_ids = {2, 3}, .logprobs = {{{2, -2}}, {{3, -3}}}},
      {.text = "bc",
       .token_ids = {4},
       .logprobs = {{{4, -4}}},
       .finish = Finish{FinishReason::kStop, {10, 4, 2, 3}}}};

  grpc::ClientContext context;
  const auto stream = stub_->Stream(&context, IdsRequest());
  engine_.AwaitRequest(0);
  v1::GenerateResponse joined;
  v1::GenerateResponse message;
  for (const Delta& delta : deltas) {
    engine_.Emit(0, delta);
    ASSERT_TRUE(stream->Read(&message));
    EXPECT_EQ(message.has_usage(), delta.finish.has_value());
    EXPECT_EQ(message.finish_reason() != 0, delta.finish.has_value());
    message.set_text(joined.text() + message.text());
    joined.MergeFrom(message);
  }
  EXPECT_FALSE(stream->Read(&message));
  EXPECT_TRUE(stream->Finish().ok());

  auto pending = GenerateAsync();
  engine_.AwaitRequest(1);
  for (const Delta& delta : deltas) engine_.Emit(1, delta);
  ASSERT_OK_AND_ASSIGN(const v1::GenerateResponse whole, pending.get());
  EXPECT_TRUE(
      google::protobuf::util::MessageDifferencer::Equals(whole, joined));
  EXPECT_EQ(whole.ShortDebugString(),
            "text: \"abc\" token_ids: 1 token_ids: 2 token_ids: 3 token_ids: 4 "
            "logprobs { token_id: 1 logprob: -1 "
            "top { token_id: 9 logprob: -0.5 } } "
            "logprobs { token_id: 2 logprob: -2 } "
            "logprobs { token_id: 3 logprob: -3 } "
            "logprobs { token_id: 4 logprob: -4 } "
            "finish_reason: FINISH_REASON_STOP usage { prompt_tokens: 10 "
            "completion_tokens: 4 cached_tokens: 2 target_forwards: 3 }");
}

TEST_F(GrpcServerTest, TokenizesAndDetokenizesSmallAndLargeRequests) {
  for (const size_t size : {size_t{1}, 4 * kMaxSmallRequestBytes}) {
    v1::TokenizeRequest text;
    text.set_prompt(std::string(size, 'a') + "<|im_end|>");
    ASSERT_OK_AND_ASSIGN(const auto tokens, client_->Tokenize(text));
    EXPECT_EQ(tokens.token_ids_size(), size + 1);
    v1::DetokenizeRequest ids;
    *ids.mutable_token_ids() = tokens.token_ids();
    ASSERT_OK_AND_ASSIGN(const auto back, client_->Detokenize(ids));
    EXPECT_EQ(back.text(), text.prompt());
  }
}

TEST_F(GrpcServerTest, RendersAChatAndReturnsItsParts) {
  v1::GenerateRequest request;
  ASSERT_TRUE(
      google::protobuf::TextFormat::ParseFromString(R"(
      messages { role: "user" name: "ana" content: "Hi" }
      messages {
        role: "assistant" reasoning: "Hm"
        tool_calls { id: "c" name: "f" arguments: "{}" }
      }
      messages { role: "tool" tool_call_id: "c" content: "1" }
      tools { name: "f" description: "D" parameters: '{"properties":{"a":{}}}' }
      thinking: false preserve_thinking: true parallel_tool_calls: false)",
                                                    request.mutable_chat()));
  auto pending = GenerateAsync(request);
  engine_.Play(0,
               "<think>So</think>On it.<|tool_call_begin|>f:1"
               "<|tool_call_argument_begin|>[]<|tool_call_end|>more");
  ASSERT_OK_AND_ASSIGN(const v1::GenerateResponse answer, pending.get());
  EXPECT_EQ(answer.reasoning(), "So");
  EXPECT_EQ(answer.text(), "On it.");
  ASSERT_EQ(answer.tool_calls_size(), 1);
  EXPECT_EQ(answer.tool_calls(0).ShortDebugString(),
            R"(id: "functions.f:1" name: "f" arguments: "[]")");
  EXPECT_EQ(answer.finish_reason(), v1::FINISH_REASON_TOOL_CALLS);

  const std::vector<int32_t> prompt = engine_.AwaitRequest(0).prompt;
  EXPECT_EQ(
      engine_.tokenizer()->Decode(prompt),
      "<|im_system|>tool_declare<|im_middle|># Tools\n\n## functions\n"
      "namespace functions {\n// D\ntype f = (_: {\n  a?: any\n}) => any;\n}\n"
      "<|im_end|><|im_user|>ana<|im_middle|>Hi<|im_end|>"
      "<|im_assistant|>assistant<|im_middle|><think>Hm</think>"
      "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
      "<|tool_call_argument_begin|>{}<|tool_call_end|>"
      "<|tool_calls_section_end|><|im_end|>"
      "<|im_system|>tool<|im_middle|>## Return of functions.f:0\n1<|im_end|>"
      "<|im_assistant|>assistant<|im_middle|><think></think>");
  v1::TokenizeRequest tokenize;
  *tokenize.mutable_chat() = request.chat();
  EXPECT_THAT(client_->Tokenize(tokenize).value().token_ids(),
              testing::ElementsAreArray(prompt));
}

TEST_F(GrpcServerTest, DescribesTheModel) {
  ASSERT_OK_AND_ASSIGN(auto info, client_->GetModelInfo());
  EXPECT_NE(info.version(), "");
  info.clear_version();
  EXPECT_EQ(info.ShortDebugString(),
            "name: \"fake-model\" device: \"fake\" ranks: 1 "
            "speculation: \"tree:16\" vocab_size: 512 max_model_len: 1000 "
            "max_num_seqs: 4 kv_cache_tokens: 4096 has_tokenizer: true "
            "default_sampling { temperature: 0.5 top_p: 0.75 top_k: 40 "
            "min_p: 0 repetition_penalty: 1 } "
            "chat_format: \"kimi-k2.6\"");
}

TEST_F(GrpcServerTest, RefusesUnknownFieldsAtAnyDepth) {
  v1::GenerateRequest outer = IdsRequest();
  outer.GetReflection()->MutableUnknownFields(&outer)->AddVarint(99, 1);
  EXPECT_THAT(client_->Generate(outer),
              FailsWith("GenerateRequest: field number 99"));

  v1::GenerateRequest inner = IdsRequest();
  v1::Sampling* sampling = inner.mutable_sampling();
  sampling->GetReflection()->MutableUnknownFields(sampling)->AddVarint(5, 1);
  const absl::Status status = client_->Stream(inner, Ignore);
  EXPECT_EQ(status.code(), Code::kInvalidArgument);
  EXPECT_THAT(status, FailsWith("Sampling: field number 5"));

  EXPECT_THAT(CallRaw("/kdtree.v1.Inference/GetModelInfo", "\x08\x01"),
              FailsWith("field number 1"));
  EXPECT_EQ(engine_.submitted(), 0);
}

TEST_F(GrpcServerTest, RefusesMalformedMessages) {
  for (const std::string method : {"Generate", "Tokenize"}) {
    // A prompt that is cut short, and one that is not UTF-8.
    for (const char* bytes : {"\x0a\x7f!", "\x0a\x01\xff"}) {
      EXPECT_EQ(
          CallRaw("/kdtree.v1.Inference/" + method, bytes).status().code(),
          Code::kInvalidArgument);
    }
  }
}

TEST_F(GrpcServerTest, LimitsTheSizeOfARequest) {
  v1::GenerateRequest request = IdsRequest();
  request.add_stop(std::string(kMaxRequestBytes - 100, 'a'));
  EXPECT_THAT(client_->Generate(request), FailsWith("stop: "));
  request.add_stop(std::string(100, 'a'));
  EXPECT_EQ(client_->Generate(request).status().code(),
            Code::kResourceExhausted);
}

TEST_F(GrpcServerTest, RefusesCompressedRequests) {
  AnswerAtOnce();
  grpc::ClientContext context;
  context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
  v1::GenerateRequest request;
  request.set_prompt(std::string(500, 'a'));
  v1::GenerateResponse response;
  EXPECT_EQ(stub_->Generate(&context, request, &response).error_code(),
            grpc::StatusCode::UNIMPLEMENTED);
}

TEST_F(GrpcServerTest, LargePromptsQueueUpToALimitAndStallNoOtherCall) {
  AnswerAtOnce();
  engine_.HoldTokenizer(true);
  v1::TokenizeRequest large;
  large.set_prompt(std::string(kMaxSmallRequestBytes + 1, 'a'));
  struct Call {
    grpc::ClientContext context;
    v1::TokenizeResponse response;
    grpc::Status status;
  };
  std::vector<Call> calls(kMaxQueuedLargeRequests + 64);
  grpc::CompletionQueue queue;
  for (Call& call : calls) {
    stub_->AsyncTokenize(&call.context, large, &queue)
        ->Finish(&call.response, &call.status, &call);
  }
  const auto next_code = [&queue] {
    void* call = nullptr;
    bool ok = false;
    EXPECT_TRUE(queue.Next(&call, &ok));
    return static_cast<Call*>(call)->status.error_code();
  };

  EXPECT_EQ(next_code(), grpc::StatusCode::RESOURCE_EXHAUSTED);
  EXPECT_EQ(client_->Generate(IdsRequest()).status(), absl::OkStatus());
  EXPECT_TRUE(Healthy());

  engine_.HoldTokenizer(false);
  size_t served = 0;
  for (size_t i = 1; i < calls.size(); ++i) {
    served += next_code() == grpc::StatusCode::OK;
  }
  EXPECT_GE(served, kMaxQueuedLargeRequests);
}

TEST_F(GrpcServerTest, Scenario4_1_ACancelReachesTheEngine) {
  auto stream = std::async(std::launch::async, [this] {
    return client_->Stream(IdsRequest(), [](const v1::GenerateResponse&) {
      return absl::AbortedError("seen enough");
    });
  });
  engine_.AwaitRequest(0);
  engine_.Emit(0, TextDelta("a"));
  EXPECT_EQ(engine_.AwaitCancel(0).code(), Code::kCancelled);
  EXPECT_EQ(stream.get(), absl::AbortedError("seen enough"));
}

TEST_F(GrpcServerTest, Scenario4_1_ADeadlineReachesTheEngine) {
  // On a busy machine a short deadline can pass before the call is made.
  for (std::chrono::milliseconds limit(20); engine_.submitted() == 0;
       limit *= 2) {
    grpc::ClientContext context;
    context.set_deadline(Clock::now() + limit);
    v1::GenerateResponse response;
    ASSERT_EQ(stub_->Generate(&context, IdsRequest(), &response).error_code(),
              grpc::StatusCode::DEADLINE_EXCEEDED);
  }
  // The client's own cancel races the server's timer.
  EXPECT_THAT(engine_.AwaitCancel(0).code(),
              testing::AnyOf(Code::kDeadlineExceeded, Code::kCancelled));
}

TEST_F(GrpcServerTest, Scenario4_2_DeadlinesRaceCompletion) {
  const std::jthread scheduler([this](const std::stop_token& stop) {
    for (int step = 0; !stop.stop_requested(); ++step) {
      for (const RequestId id : engine_.open_requests()) {
        engine_.Emit(id, step % 3 == 0 ? LastDelta("z") : TextDelta("a"));
      }
      std::this_thread::sleep_for(std::chrono::microseconds(300));
    }
  });
  std::atomic<int> completed = 0;
  std::atomic<int> expired = 0;
  const auto make_calls = [&](int seed) {
    std::mt19937 random(seed);
    // Follows the time a call takes here, so that about half are in time.
    std::chrono::duration<double> typical(0.002);
    for (int i = 0; i < 400; ++i) {
      grpc::ClientContext context;
      context.set_deadline(
          Clock::now() +
          std::chrono::duration_cast<Clock::duration>(
              typical * std::uniform_real_distribution(0.0, 2.0)(random)));
      v1::GenerateResponse response;
      grpc::Status status;
      if (i % 2 == 0) {
        status = stub_->Generate(&context, IdsRequest(), &response);
      } else {
        const auto stream = stub_->Stream(&context, IdsRequest());
        while (stream->Read(&response)) continue;
        status = stream->Finish();
      }
      if (status.ok()) {
        EXPECT_THAT(response.text(), testing::EndsWith("z"));
      } else {
        EXPECT_EQ(status.error_code(), grpc::StatusCode::DEADLINE_EXCEEDED)
            << status.error_message();
      }
      ++(status.ok() ? completed : expired);
      typical *= status.ok() ? 0.9 : 1.1;
    }
  };
  {
    std::vector<std::jthread> clients(8);
    for (int seed = 0; std::jthread & client : clients) {
      client = std::jthread(make_calls, seed++);
    }
  }
  EXPECT_GT(completed, 0);
  EXPECT_GT(expired, 0);
  server_.reset();  // Would hang on a call that was never finished.
  engine_.AwaitIdle();
}

TEST_F(GrpcServerTest, Scenario4_3_AClientThatStopsReadingHarmsNoOther) {
  engine_.on_submit = [this](RequestId id) {
    if (id > 0) engine_.Emit(id, LastDelta("ok"));
  };
  grpc::ClientContext context;
  const auto stalled = stub_->Stream(&context, IdsRequest());
  engine_.AwaitRequest(0);

  // Another call completes between any two of the stalled stream's deltas.
  Delta delta = TextDelta(std::string(kMaxUnsentTokens / 8, 'a'));
  delta.text.resize(64 << 10, 'a');
  int emitted = 0;
  while (engine_.Emit(0, delta)) {
    ASSERT_OK(client_->Generate(IdsRequest()));
    ASSERT_LT(++emitted, 2000) << "the stream is buffered without limit";
  }
  EXPECT_EQ(engine_.AwaitCancel(0).code(), Code::kResourceExhausted);

  for (v1::GenerateResponse response; stalled->Read(&response);) continue;
  EXPECT_EQ(stalled->Finish().error_code(),
            grpc::StatusCode::RESOURCE_EXHAUSTED);
}

TEST_F(GrpcServerTest, Scenario5_1_AnEngineErrorEndsOpenCalls) {
  auto pending = GenerateAsync();
  engine_.AwaitRequest(0);
  engine_.Emit(0, TextDelta("a"));
  engine_.Break(absl::InternalError("the device fell over"));
  EXPECT_EQ(pending.get().status(),
            absl::InternalError("the device fell over"));
}

TEST_F(GrpcServerTest, IsUnavailableUntilItHasAnEngine) {
  Listen();
  const absl::Status loading =
      absl::UnavailableError("the model is still loading");
  EXPECT_FALSE(Healthy());
  EXPECT_EQ(client_->GetModelInfo().status(), loading);
  EXPECT_EQ(client_->Generate(IdsRequest()).status(), loading);
  EXPECT_EQ(client_->Stream(IdsRequest(), Ignore), loading);

  server_->Serve(engine_, "fake-model");
  EXPECT_TRUE(Healthy());
  ASSERT_OK(client_->GetModelInfo());
}

TEST_F(GrpcServerTest, Scenario4_8_DrainingRefusesNewCallsAndServesOpenOnes) {
  auto open = GenerateAsync();
  engine_.AwaitRequest(0);
  EXPECT_EQ(server_->open_calls(), 1);
  server_->Drain();
  EXPECT_FALSE(Healthy());
  EXPECT_EQ(client_->Generate(IdsRequest()).status(),
            absl::UnavailableError("the server is shutting down"));
  engine_.Emit(0, LastDelta("done"));
  ASSERT_OK_AND_ASSIGN(const v1::GenerateResponse answer, open.get());
  EXPECT_EQ(answer.text(), "done");
}

TEST_F(GrpcServerTest, Scenario4_8_StoppingEndsCallsThatAreStillOpen) {
  auto unary = GenerateAsync();
  engine_.AwaitRequest(0);
  grpc::ClientContext context;
  const auto stalled = stub_->Stream(&context, IdsRequest());
  engine_.AwaitRequest(1);
  // More than the connection will take, so that a write is pending.
  engine_.Emit(1, {.text = std::string(32 << 20, 'a'), .token_ids = {1}});

  server_.reset();
  EXPECT_THAT(engine_.open_requests(), ElementsAre());
  EXPECT_EQ(unary.get().status().code(), Code::kUnavailable);
  for (v1::GenerateResponse response; stalled->Read(&response);) continue;
  EXPECT_EQ(stalled->Finish().error_code(), grpc::StatusCode::UNAVAILABLE);
}

TEST_F(GrpcServerTest, Scenario5_7_DoesNotShareItsPort) {
  const std::string& address = server_->address();
  const int port = std::stoi(address.substr(address.rfind(':') + 1));
  EXPECT_THAT(GrpcServer::Listen({.port = port}),
              FailsWith("cannot listen on " + address));
}

}  // namespace
}  // namespace kdtree
