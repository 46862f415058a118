#include "server/http/connection.h"

#include <boost/beast/http/status.hpp>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/http/request_parser.h"
#include "server/request_record.h"

namespace kdtree {
namespace {

using Clock = Connection::Clock;

constexpr Clock::time_point kNever = Clock::time_point::max();
constexpr size_t kSmallReadBytes = size_t{4} << 10;
constexpr size_t kLargeReadBytes = size_t{64} << 10;
constexpr char kJsonType[] = "application/json";

bool IsProbe(const std::string& path) {
  return path == kReadyPath || path == kLivePath || path == kMetricsPath;
}

// The log and the metrics use gRPC's codes for both protocols.
absl::StatusCode CodeOf(int http_status) {
  using enum absl::StatusCode;
  if (http_status == 401) return kUnauthenticated;
  if (http_status == 403) return kPermissionDenied;
  if (http_status == 429) return kResourceExhausted;
  if (http_status == 503) return kUnavailable;
  if (http_status >= 500) return kInternal;
  return http_status >= 400 ? kInvalidArgument : kOk;
}

// A request that counts against the site's buffered bytes while it lasts.
class HeldRequest : public HttpRequest {
 public:
  explicit HeldRequest(Site& site) : site_(site) {}
  HeldRequest(const HeldRequest&) = delete;
  HeldRequest& operator=(const HeldRequest&) = delete;
  ~HeldRequest() { site_.buffered_bytes -= bytes_; }

  // Whether there is room for a body of this size. There is for a small one.
  bool GrowTo(size_t bytes) {
    if (bytes <= kMaxSmallRequestBytes) return true;
    site_.buffered_bytes += bytes - bytes_;
    bytes_ = bytes;
    return site_.buffered_bytes <= kMaxBufferedHttpBytes;
  }

  bool large() const { return bytes_ > 0; }

 private:
  Site& site_;
  size_t bytes_ = 0;
};

class HttpConnection;

// Hands a response over from any thread to its connection's.
class Exchange final : public HttpExchange {
 public:
  Exchange(Site& site, std::weak_ptr<HttpConnection> connection,
           std::shared_ptr<RequestRecord> record)
      : site_(site),
        connection_(std::move(connection)),
        record_(std::move(record)) {}

  void Reply(int status, std::string json) override;
  void ReplyText(std::string text) override;
  void SendEvents(std::string events, std::function<void()> sent) override;
  void EndEvents(std::string events) override;

  std::shared_ptr<RequestRecord> record() const override { return record_; }

  void OnCancel(Cancel cancel) override {
    const std::lock_guard lock(mutex_);
    cancel_ = std::move(cancel);
    if (!cancelled_.ok()) cancel_(cancelled_);
  }

  absl::Status cancelled() const override {
    const std::lock_guard lock(mutex_);
    return cancelled_;
  }

  void CancelWith(const absl::Status& why) {
    const std::lock_guard lock(mutex_);
    if (!cancelled_.ok()) return;
    cancelled_ = why;
    if (cancel_) cancel_(why);
  }

 private:
  void Post(std::function<void(HttpConnection&)> task);

  Site& site_;
  const std::weak_ptr<HttpConnection> connection_;
  const std::shared_ptr<RequestRecord> record_;
  mutable std::mutex mutex_;
  Cancel cancel_;
  absl::Status cancelled_;
};

// A read is pending even while a response is made, so a hang-up shows at once.
class HttpConnection final
    : public Connection,
      public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Site& site, std::unique_ptr<Socket> socket)
      : site_(site),
        socket_(std::move(socket)),
        surplus_(site.connections.size() >= site.options.max_connections) {}

  void Start() {
    AwaitRequest();
    socket_->Handshake(Then(&HttpConnection::OnRead));
  }

  void Reply(int status, const char* type, const std::string& body) {
    if (record_) record_->NoteFailure(CodeOf(status));
    QueueHead(status,
              absl::StrCat("Content-Type: ", type,
                           "\r\nContent-Length: ", body.size(), "\r\n"));
    if (head_.method != "HEAD") queued_ += body;
    response_.complete = true;
    Write();
  }

  void SendEvents(const std::string& events, std::function<void()> sent,
                  bool last) {
    // HTTP/1.0, which some proxies speak, ends a stream by closing instead.
    const bool chunked = !head_.http_1_0;
    if (!std::exchange(response_.streaming, true)) {
      head_.keep_alive &= chunked;
      QueueHead(200, absl::StrCat(
                         "Content-Type: text/event-stream\r\n"
                         "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
                         chunked ? "Transfer-Encoding: chunked\r\n" : ""));
    }
    if (chunked && !events.empty()) {
      absl::StrAppend(&queued_, absl::Hex(events.size()), "\r\n", events,
                      "\r\n");
    } else {
      queued_ += events;
    }
    if (chunked && last) queued_ += "0\r\n\r\n";
    if (sent) queued_callbacks_.push_back(std::move(sent));
    response_.complete = last;
    Write();
  }

  void Sweep(Clock::time_point now) override {
    const Clock::duration since_write = now - last_write_;
    if (now > read_deadline_ ||
        (writing_ && since_write > site_.options.client_timeout)) {
      Close();
    } else if (response_.streaming && !response_.complete && !writing_ &&
               since_write > site_.heartbeat_period()) {
      // A comment, lest a proxy give up on a long wait for the first token.
      SendEvents(":\n\n", nullptr, /*last=*/false);
    }
  }

  void Cancel(const absl::Status& why) override {
    if (record_) record_->NoteFailure(why.code());
    if (exchange_) exchange_->CancelWith(why);
  }

  void Close() override {
    Cancel(absl::CancelledError("the connection closed"));
    EndRequest();
    socket_->Close();
    site_.connections.erase(shared_from_this());
  }

  bool open() const { return socket_->open(); }

 private:
  struct Response {
    bool streaming = false;
    bool complete = false;  // Its last byte is queued.
  };

  // The completion handler for every read and write.
  Socket::Done Then(void (HttpConnection::*next)(size_t)) {
    return [self = shared_from_this(), next](bool ok, size_t bytes) {
      if (!self->open()) return;
      ok ? (*self.*next)(bytes) : self->Close();
    };
  }

  void AwaitRequest() {
    parser_.emplace();
    head_ = {};
    response_ = {};
    read_deadline_ = Clock::now() +
                     (surplus_ ? site_.hang_up_period()
                               : Site::Duration(site_.options.client_timeout));
  }

  void Read() {
    // A client that has sent this far ahead can wait.
    if (reading_ || input_.size() > kMaxHttpHeadBytes) return;
    reading_ = true;
    const size_t size =
        request_ && request_->large() ? kLargeReadBytes : kSmallReadBytes;
    if (arriving_.size() != size) arriving_ = std::vector<char>(size);
    socket_->ReadSome(arriving_, Then(&HttpConnection::OnRead));
  }

  void OnRead(size_t bytes) {
    reading_ = false;
    if (!hanging_up_) input_.append(arriving_.data(), bytes);
    Parse();
  }

  void Parse() {
    if (parser_) {
      if (const auto refusal = TakeInput()) Refuse(*refusal);
    }
    Read();
  }

  std::optional<HttpRefusal> TakeInput() {
    if (!parser_->has_head()) {
      if (auto refusal = parser_->Take(input_)) return refusal;
      if (!parser_->has_head()) return std::nullopt;
      if (auto refusal = OnHead()) return refusal;
    }
    if (auto refusal = parser_->Take(input_)) return refusal;
    if (!request_->GrowTo(parser_->body_bytes())) {
      return HttpRefusal{429,
                         "too many large requests are arriving; try again"};
    }
    if (parser_->done()) {
      Dispatch();
    } else if (std::exchange(head_.expects_continue, false)) {
      queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
      Write();
    }
    return std::nullopt;
  }

  // Before the body, so that a stranger's takes no memory.
  std::optional<HttpRefusal> OnHead() {
    head_ = parser_->head();
    head_.keep_alive &= !surplus_;
    if (auto refusal = site_.guard.Check(head_.for_guard)) return refusal;
    if (!parser_->done() || !IsProbe(head_.path)) {
      StartRecord();
      if (auto refusal = CheckClient()) return refusal;
    }
    if (head_.compressed) {
      return HttpRefusal{415,
                         "Content-Encoding: compressed bodies are refused"};
    }
    request_ = std::make_shared<HeldRequest>(site_);
    read_deadline_ = Clock::now() + site_.options.client_timeout;
    return std::nullopt;
  }

  std::optional<HttpRefusal> CheckClient() const {
    const HttpOptions& options = site_.options;
    if (options.access.needs_certificate() && !socket_->certified()) {
      return HttpRefusal{403, "this server needs a client certificate"};
    }
    const absl::Status key = options.access.keys.Check(head_.authorization);
    if (!key.ok()) return HttpRefusal{401, std::string(key.message())};
    if (!surplus_) return std::nullopt;
    return HttpRefusal{429, absl::StrCat(options.max_connections,
                                         " connections are open already")};
  }

  void StartRecord() {
    record_ = std::make_shared<RequestRecord>(
        RequestRecord::Arrival{.protocol = "http",
                               .peer = socket_->peer(),
                               .route = head_.path,
                               .id = head_.request_id});
  }

  void Dispatch() {
    request_->method = head_.method == "HEAD" ? "GET" : head_.method;
    request_->path = head_.path;
    request_->body = parser_->ReleaseBody();
    StopParsing();
    exchange_ = std::make_shared<Exchange>(site_, weak_from_this(), record_);
    ++site_.open_requests;
    site_.handler.Handle(std::move(request_), exchange_);
  }

  void Refuse(const HttpRefusal& refusal) {
    if (!record_) StartRecord();
    request_.reset();
    head_.keep_alive = false;
    hanging_up_ = true;
    input_.clear();
    StopParsing();
    Reply(refusal.status, kJsonType,
          site_.handler.DescribeRefusal(refusal.status, refusal.why));
  }

  void StopParsing() {
    parser_.reset();
    input_.shrink_to_fit();
    read_deadline_ = kNever;
  }

  void QueueHead(int status, const std::string& fields) {
    namespace http = boost::beast::http;
    const std::string reason =
        http::obsolete_reason(http::int_to_status(status));
    absl::StrAppend(&queued_, "HTTP/1.1 ", status, " ", reason, "\r\n", fields);
    if (record_) {
      absl::StrAppend(&queued_, kRequestIdHeader, ": ", record_->id(), "\r\n");
    }
    if (status == 401) queued_ += "WWW-Authenticate: Bearer\r\n";
    absl::StrAppend(&queued_,
                    "Connection: ", head_.keep_alive ? "keep-alive" : "close",
                    "\r\n\r\n");
  }

  void Write() {
    if (writing_) return;
    writing_ = std::exchange(queued_, {});
    writing_callbacks_.swap(queued_callbacks_);
    last_write_ = Clock::now();
    socket_->WriteAll(*writing_, Then(&HttpConnection::OnWritten));
  }

  void OnWritten(size_t /*bytes*/) {
    writing_.reset();
    for (const auto& sent : std::exchange(writing_callbacks_, {})) sent();
    if (!queued_.empty() || !queued_callbacks_.empty()) return Write();
    if (!response_.complete) return;

    EndRequest();
    if (head_.keep_alive) {
      AwaitRequest();
    } else {
      // Closing with a request half read would reset the connection, and the
      // client might never see why.
      socket_->EndWriting();
      read_deadline_ = Clock::now() + site_.hang_up_period();
      hanging_up_ = true;
      input_.clear();
    }
    Parse();
  }

  void EndRequest() {
    if (const auto record = std::exchange(record_, nullptr)) record->End();
    if (std::exchange(exchange_, nullptr)) --site_.open_requests;
  }

  Site& site_;
  const std::unique_ptr<Socket> socket_;
  // It came past the limit on connections, and may only make one probe.
  const bool surplus_;

  std::vector<char> arriving_;
  bool reading_ = false;
  bool hanging_up_ = false;  // What arrives is dropped.
  std::string input_;        // Read, but not yet parsed.
  Clock::time_point read_deadline_ = kNever;

  std::optional<RequestParser> parser_;  // While a request is awaited.
  RequestHead head_;
  std::shared_ptr<HeldRequest> request_;   // While its body arrives.
  std::shared_ptr<Exchange> exchange_;     // While the handler has it.
  std::shared_ptr<RequestRecord> record_;  // Null for a probe.

  Response response_;
  std::string queued_;
  std::optional<std::string> writing_;
  std::vector<std::function<void()>> queued_callbacks_;
  std::vector<std::function<void()>> writing_callbacks_;
  Clock::time_point last_write_;
};

void Exchange::Post(std::function<void(HttpConnection&)> task) {
  site_.post([weak = connection_, task = std::move(task)] {
    const std::shared_ptr<HttpConnection> connection = weak.lock();
    if (connection && connection->open()) task(*connection);
  });
}

void Exchange::Reply(int status, std::string json) {
  Post([status, json = std::move(json)](HttpConnection& connection) {
    connection.Reply(status, kJsonType, json);
  });
}

void Exchange::ReplyText(std::string text) {
  Post([text = std::move(text)](HttpConnection& connection) {
    connection.Reply(200, "text/plain; version=0.0.4; charset=utf-8", text);
  });
}

void Exchange::SendEvents(std::string events, std::function<void()> sent) {
  Post([events = std::move(events),
        sent = std::move(sent)](HttpConnection& connection) mutable {
    connection.SendEvents(events, std::move(sent), /*last=*/false);
  });
}

void Exchange::EndEvents(std::string events) {
  Post([events = std::move(events)](HttpConnection& connection) {
    connection.SendEvents(events, nullptr, /*last=*/true);
  });
}

}  // namespace

void Connection::Open(Site& site, std::unique_ptr<Socket> socket) {
  const auto connection =
      std::make_shared<HttpConnection>(site, std::move(socket));
  site.connections.insert(connection);
  connection->Start();
}

}  // namespace kdtree
