// Clients that hold on to the gRPC server. A test that waits for a limit which
// does not act is aborted after a minute.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <optional>
#include <string>

#include "server/grpc/server.h"
#include "tests/server/fake_engine.h"
#include "tests/server/http_client.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using namespace std::string_literals;

constexpr std::chrono::milliseconds kBrief(200);

auto InAMinute() {
  return std::chrono::system_clock::now() + std::chrono::minutes(1);
}

// Just enough HTTP/2 to play a client that misbehaves. Sizes are below 128.
std::string Frame(char type, char flags, char stream, const std::string& body) {
  return std::string{0,    0,     static_cast<char>(body.size()),
                     type, flags, 0,
                     0,    0,     stream} +
         body;
}

std::string Header(const std::string& name, const std::string& value) {
  return "\0"s + static_cast<char>(name.size()) + name +
         static_cast<char>(value.size()) + value;
}

std::string Greeting() {
  return "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + Frame(4, 0, 0, "") +
         Frame(4, 1, 0, "");
}

// Opens stream 1.
std::string Headers(const std::string& method) {
  return Frame(1, 4, 1,
               "\x83\x86" + Header(":path", "/kdtree.v1.Inference/" + method) +
                   Header(":authority", "localhost") +
                   Header("content-type", "application/grpc") +
                   Header("te", "trailers"));
}

// The server sends its settings first on any connection that it takes.
bool IsTaken(HttpClient& client) {
  client.Send(Greeting());
  return !client.Take(1).empty();
}

class GrpcLimitsTest : public testing::Test {
 protected:
  void Listen(GrpcOptions options) {
    options.port = 0;
    ASSERT_OK_AND_ASSIGN(server_, GrpcServer::Listen(options));
    server_->Serve(engine_, "fake-model");
  }

  FakeEngine engine_;
  std::unique_ptr<GrpcServer> server_;
};

TEST_F(GrpcLimitsTest, LimitsConnectionsAndFreesTheirPlaces) {
  Listen({.max_connections = 2});
  HttpClient first(server_->address());
  std::optional<HttpClient> second(server_->address());
  EXPECT_TRUE(IsTaken(first));
  EXPECT_TRUE(IsTaken(*second));
  for (int i = 0; i < 200; ++i) {
    HttpClient extra(server_->address());
    ASSERT_FALSE(IsTaken(extra));
  }
  const auto deadline = InAMinute();
  do {
    ASSERT_LT(std::chrono::system_clock::now(), deadline);
    second.emplace(server_->address());
  } while (!IsTaken(*second));
}

TEST_F(GrpcLimitsTest, HangsUpOnAClientThatNeverGreets) {
  Listen({.client_timeout = kBrief});
  HttpClient client(server_->address());
  client.Send("PRI * HTTP");
  EXPECT_NE(client.ReadToEnd(), "");
}

TEST_F(GrpcLimitsTest, AnIdleClientIsToldToGoAway) {
  Listen({.idle_timeout = kBrief});
  HttpClient client(server_->address());
  client.Send(Greeting());
  EXPECT_THAT(client.ReadToEnd(), testing::HasSubstr("idle"));
}

TEST_F(GrpcLimitsTest, LimitsHowOftenAClientPings) {
  const auto keeps_a_client = [&](std::chrono::milliseconds min_interval) {
    Listen({.idle_timeout = 5 * kBrief, .min_ping_interval = min_interval});
    HttpClient client(server_->address());
    const std::string ping = Frame(6, 0, 0, "pingping");
    client.Send(Greeting() + ping + ping + ping + ping + ping);
    return client.ReadToEnd().find("too_many_pings") == std::string::npos;
  };
  EXPECT_TRUE(keeps_a_client(std::chrono::milliseconds(0)));
  EXPECT_FALSE(keeps_a_client(std::chrono::minutes(1)));
}

TEST_F(GrpcLimitsTest, EndsTheCallOfAClientThatAnswersNoPing) {
  // On a busy machine the limit can pass before the request is read.
  for (auto limit = kBrief; engine_.submitted() == 0; limit *= 2) {
    ASSERT_LT(limit, std::chrono::seconds(30));
    Listen({.client_timeout = limit});
    HttpClient client(server_->address());
    client.Send(Greeting() + Headers("Stream") +
                Frame(0, 1, 1, "\0\0\0\0\3\n\1a"s));
    client.ReadToEnd();
  }
  EXPECT_EQ(engine_.AwaitCancel(0).code(), absl::StatusCode::kCancelled);
}

TEST_F(GrpcLimitsTest, EndsACallWhoseRequestNeverComes) {
  // Long enough for this client to answer each ping.
  Listen({.client_timeout = 5 * kBrief});
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(grpc::CreateCustomChannel(
      server_->address(), grpc::InsecureChannelCredentials(), arguments));
  for (const std::string method : {"Generate", "Tokenize"}) {
    grpc::ClientContext context;
    context.set_deadline(InAMinute());
    grpc::CompletionQueue queue;
    void* tag = nullptr;
    bool ok = false;
    const auto call =
        stub.PrepareCall(&context, "/kdtree.v1.Inference/" + method, &queue);
    call->StartCall(&queue);
    ASSERT_TRUE(queue.Next(&tag, &ok));
    grpc::Status status;
    call->Finish(&status, &queue);
    ASSERT_TRUE(queue.Next(&tag, &ok));
    EXPECT_EQ(status.error_code(), grpc::StatusCode::DEADLINE_EXCEEDED);
    EXPECT_EQ(status.error_message(), "the request did not arrive in time");
  }
  server_.reset();  // Would hang on a call that was never finished.
}

}  // namespace
}  // namespace kdtree
