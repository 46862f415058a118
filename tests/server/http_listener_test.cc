#include <filesystem>
#include <future>
#include <list>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "server/http/browser_guard.h"
#include "server/http/listener.h"
#include "tests/server/http_client.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;

constexpr std::chrono::milliseconds kImpatient(300);

std::string PostHead(const std::string& fields) {
  return "POST / HTTP/1.1\r\nContent-Type: application/json\r\n" + fields +
         "\r\n\r\n";
}

// Echoes a request, but at /hold it starts a stream and leaves it to the test.
class HttpListenerTest : public testing::Test, protected HttpHandler {
 protected:
  void Listen(HttpOptions options = {}) {
    options.port = 0;
    listener_ = HttpListener::Listen(options, *this).value();
    address_ = listener_->address();
  }

  void TearDown() override { listener_->Stop(); }

  void Handle(std::shared_ptr<const HttpRequest> request,
              std::shared_ptr<HttpExchange> exchange) override {
    if (request->path == "/hold") return held_.set_value(exchange);
    if (request->path == "/stream") return exchange->SendEvents("a", nullptr);
    exchange->Reply(200, request->method + request->path + request->body);
  }

  std::string DescribeRefusal(int, const std::string& why) const override {
    return why;
  }

  std::unique_ptr<HttpListener> listener_;
  std::string address_;
  std::promise<std::shared_ptr<HttpExchange>> held_;
};

TEST_F(HttpListenerTest, ServesRequestsInTurnOnOneConnection) {
  Listen();
  HttpClient client(address_);
  client.Send(HttpPost("/a?q", "1") + HttpGet("/b") +
              "HEAD /c HTTP/1.1\r\n\r\n");
  EXPECT_EQ(client.Read().body, "POST/a1");
  EXPECT_EQ(client.Read().body, "GET/b");
  EXPECT_EQ(client.ReadHead().status, 200);

  client.Send(PostHead("Transfer-Encoding: chunked\r\nExpect: 100-continue"));
  EXPECT_EQ(client.ReadHead().head, "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_EQ(client.Ask("1\r\nx\r\n2\r\nyz\r\n0\r\n\r\n").body, "POST/xyz");
}

TEST_F(HttpListenerTest, StreamsToAnHttp10ClientWithoutChunks) {
  Listen();
  HttpClient client(address_);
  client.Send("GET /hold HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
  held_.get_future().get()->EndEvents("events");
  EXPECT_THAT(client.ReadToEnd(), EndsWith("close\r\n\r\nevents"));
}

TEST_F(HttpListenerTest, RefusesWhatAWebPageCanSend) {
  Listen({.allowed_hosts = {"kimi.test"}});
  const auto status_with = [&](const char* usual, const char* instead) {
    return HttpClient(address_)
        .Ask(absl::StrReplaceAll(HttpPost("/", "{}"), {{usual, instead}}))
        .status;
  };
  for (const char* host :
       {"LocalHost:1", "127.0.0.1", "[::1]:1", "kimi.test:1"}) {
    EXPECT_EQ(status_with("localhost", host), 200) << host;
  }
  for (const char* host :
       {"page.test", "localhost.page.test:1", "127.0.0.1.test"}) {
    EXPECT_EQ(status_with("localhost", host), 403) << host;
  }
  for (const char* origin :
       {"Origin: null\r\nHost", "origin: http://localhost\r\nHost"}) {
    EXPECT_EQ(status_with("Host", origin), 403) << origin;
  }
  EXPECT_EQ(status_with("json", "JSON ; charset=utf-8"), 200);
  EXPECT_EQ(status_with("application", "text/plain; application"), 415);
  EXPECT_EQ(status_with("Content-Type", "Other"), 415);
  EXPECT_FALSE(BrowserGuard{.allow_any_host = true}.Check({.host = "a.test"}));
  EXPECT_TRUE(BrowserGuard{.allow_any_host = true}.Check({.has_origin = true}));
}

TEST_F(HttpListenerTest, RefusesMalformedAndOversizedRequests) {
  Listen();
  const auto status_of = [&](const std::string& request) {
    return HttpClient(address_).Ask(request).status;
  };
  const std::string largest(kMaxHttpBodyBytes, ' ');
  EXPECT_EQ(status_of(HttpPost("/", largest)), 200);
  EXPECT_EQ(status_of(HttpPost("/", largest + ' ')), 413);
  EXPECT_EQ(status_of(PostHead("Transfer-Encoding: chunked") + "ffffffff\r\n"),
            413);
  EXPECT_EQ(status_of(HttpGet("/" + std::string(kMaxHttpHeadBytes, 'x'))), 431);
  EXPECT_EQ(status_of(PostHead("Transfer-Encoding: chunked") + "1;" + largest),
            431);
  EXPECT_EQ(status_of(PostHead("Content-Encoding: gzip")), 415);
  EXPECT_EQ(status_of(PostHead("Content-Length: -1")), 400);
  EXPECT_EQ(status_of("\x16\x03\x01 hello\r\n\r\n"), 400);
}

TEST_F(HttpListenerTest, LimitsTheBytesOfBodiesThatAreArriving) {
  Listen();
  const std::string head = PostHead(absl::StrCat(
      "Expect: 100-continue\r\nContent-Length: ", kMaxHttpBodyBytes));
  std::list<HttpClient> senders;
  while (senders.size() < kMaxBufferedHttpBytes / kMaxHttpBodyBytes) {
    ASSERT_EQ(senders.emplace_back(address_).Ask(head).status, 100);
  }
  EXPECT_EQ(HttpClient(address_).Ask(head).status, 429);
  const auto chunked = [&](size_t size) {
    return HttpClient(address_).Ask(
        absl::StrCat(PostHead("Transfer-Encoding: chunked"), absl::Hex(size),
                     "\r\n", std::string(size, ' '), "\r\n0\r\n\r\n"));
  };
  EXPECT_EQ(chunked(kMaxSmallRequestBytes).status, 200);
  EXPECT_EQ(chunked(kMaxSmallRequestBytes + 1).status, 429);
  ASSERT_EQ(senders.back().Ask(std::string(kMaxHttpBodyBytes, ' ')).status,
            200);
  EXPECT_EQ(HttpClient(address_).Ask(head).status, 100);
}

TEST_F(HttpListenerTest, LimitsConnections) {
  Listen({.max_connections = 1});
  HttpClient first(address_);
  EXPECT_EQ(first.Ask(HttpGet("/")).status, 200);
  HttpClient second(address_);
  EXPECT_EQ(second.Ask(HttpGet("/")).status, 429);
  EXPECT_EQ(HttpClient(address_).Ask(HttpGet("/")).status, 0);
  EXPECT_EQ(first.Ask(HttpGet("/")).status, 200);
}

TEST_F(HttpListenerTest, AnswersAProbePastTheLimitOnConnections) {
  Listen({.max_connections = 1});
  HttpClient first(address_);
  const HttpResponse probe = HttpClient(address_).Ask(HttpGet(kLivePath));
  EXPECT_EQ(probe.status, 200);
  EXPECT_THAT(probe.head, HasSubstr("Connection: close"));
}

TEST_F(HttpListenerTest, Scenario4_1_SeesAHangUpBehindAnotherRequest) {
  Listen();
  std::optional<HttpClient> client(address_);
  client->Send(HttpGet("/hold"));
  std::promise<absl::Status> cancelled;
  held_.get_future().get()->OnCancel(
      [&](const absl::Status& why) { cancelled.set_value(why); });
  client->Send(HttpGet("/next"));
  client.reset();
  EXPECT_THAT(cancelled.get_future().get(), FailsWith("closed"));
}

TEST_F(HttpListenerTest, HoldsAThousandStreamsWithoutAThreadEach) {
  Listen();
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"),
                         {});
  };
  const auto before = threads();
  std::list<HttpClient> clients;
  while (clients.size() < 1000)
    clients.emplace_back(address_).Send(HttpGet("/stream"));
  for (HttpClient& client : clients) {
    ASSERT_EQ(client.ReadHead().status, 200);
    ASSERT_EQ(client.ReadChunk(), "a");
  }
  EXPECT_EQ(listener_->open_requests(), 1000);
  EXPECT_LE(threads(), before);
}

TEST_F(HttpListenerTest, HangsUpOnIdleAndSlowSenders) {
  Listen({.client_timeout = kImpatient});
  HttpClient idle(address_), in_head(address_), in_body(address_);
  in_head.Send("GET / HT");
  in_body.Send(PostHead("Content-Length: 2") + "{");
  for (HttpClient* client : {&idle, &in_head, &in_body}) {
    EXPECT_EQ(client->ReadToEnd(), "");
  }
}

TEST_F(HttpListenerTest, KeepsAQuietStreamAliveButNotAnUnreadOne) {
  Listen({.client_timeout = kImpatient});
  HttpClient client(address_);
  client.Send(HttpGet("/hold"));
  const std::shared_ptr<HttpExchange> exchange = held_.get_future().get();
  exchange->SendEvents("", nullptr);
  EXPECT_THAT(client.ReadHead().head, HasSubstr("text/event-stream"));
  for (int i = 0; i < 6; ++i) EXPECT_EQ(client.ReadChunk(), ":\n\n");

  std::promise<absl::Status> cancelled;
  exchange->OnCancel(
      [&](const absl::Status& why) { cancelled.set_value(why); });
  exchange->SendEvents(std::string(64 << 20, 'x'), [] { ADD_FAILURE(); });
  EXPECT_THAT(cancelled.get_future().get(), FailsWith("closed"));
}

}  // namespace
}  // namespace kdtree
