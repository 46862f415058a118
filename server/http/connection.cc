#include "server/http/connection.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/request/record.h"

namespace kdtree {
namespace {

constexpr size_t kSmallReadBytes = size_t{4} << 10;
constexpr size_t kLargeReadBytes = size_t{64} << 10;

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

}  // namespace

// A request that counts against the site's buffered bytes while it lasts.
class Connection::HeldRequest : public HttpRequest {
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

void Connection::Open(Site& site, std::unique_ptr<Socket> socket) {
  const std::shared_ptr<Connection> connection(
      new Connection(site, std::move(socket)));
  site.connections.insert(connection);
  connection->AwaitRequest();
  connection->socket_->Handshake(connection->Then(&Connection::OnRead));
}

Connection::Connection(Site& site, std::unique_ptr<Socket> socket)
    : site_(site),
      socket_(std::move(socket)),
      surplus_(site.connections.size() >= site.options.max_connections) {}

void Connection::Reply(int status, const char* type, const std::string& body) {
  if (record_) record_->NoteFailure(CodeOf(status));
  response_.AppendWhole(status, type, body, queued_);
  Write();
}

void Connection::SendEvents(const std::string& events,
                            std::function<void()> sent, bool last) {
  response_.AppendEvents(events, last, queued_);
  if (sent) queued_callbacks_.push_back(std::move(sent));
  Write();
}

void Connection::Sweep(Clock::time_point now) {
  const Clock::duration since_write = now - last_write_;
  if (now > read_deadline_ ||
      (writing_ && since_write > site_.options.client_timeout)) {
    Close();
  } else if (response_.streaming() && !writing_ &&
             since_write > site_.heartbeat_period()) {
    // A comment, lest a proxy give up on a long wait for the first token.
    SendEvents(":\n\n", nullptr, /*last=*/false);
  }
}

void Connection::Cancel(const absl::Status& why) {
  if (record_) record_->NoteFailure(why.code());
  if (exchange_) exchange_->CancelWith(why);
}

void Connection::Close() {
  Cancel(absl::CancelledError("the connection closed"));
  EndRequest();
  socket_->Close();
  site_.connections.erase(shared_from_this());
}

Socket::Done Connection::Then(void (Connection::*next)(size_t)) {
  return [self = shared_from_this(), next](bool ok, size_t bytes) {
    if (!self->open()) return;
    ok ? (*self.*next)(bytes) : self->Close();
  };
}

void Connection::AwaitRequest() {
  parser_.emplace();
  head_ = {};
  response_ = {};
  read_deadline_ =
      Clock::now() + (surplus_ ? site_.hang_up_period()
                               : Site::Duration(site_.options.client_timeout));
}

void Connection::Read() {
  // A client that has sent this far ahead can wait.
  if (reading_ || input_.size() > kMaxHttpHeadBytes) return;
  reading_ = true;
  const size_t size =
      request_ && request_->large() ? kLargeReadBytes : kSmallReadBytes;
  if (arriving_.size() != size) arriving_ = std::vector<char>(size);
  socket_->ReadSome(arriving_, Then(&Connection::OnRead));
}

void Connection::OnRead(size_t bytes) {
  reading_ = false;
  if (!hanging_up_) input_.append(arriving_.data(), bytes);
  Parse();
}

void Connection::Parse() {
  if (parser_) {
    if (const auto refusal = TakeInput()) Refuse(*refusal);
  }
  Read();
}

std::optional<HttpRefusal> Connection::TakeInput() {
  if (!parser_->has_head()) {
    if (auto refusal = parser_->Take(input_)) return refusal;
    if (!parser_->has_head()) return std::nullopt;
    if (auto refusal = OnHead()) return refusal;
  }
  if (auto refusal = parser_->Take(input_)) return refusal;
  if (!request_->GrowTo(parser_->body_bytes())) {
    return HttpRefusal{429, "too many large requests are arriving; try again"};
  }
  if (parser_->done()) {
    Dispatch();
  } else if (std::exchange(head_.expects_continue, false)) {
    queued_ += kContinue;
    Write();
  }
  return std::nullopt;
}

// Before the body, so that a stranger's takes no memory.
std::optional<HttpRefusal> Connection::OnHead() {
  head_ = parser_->head();
  response_ = ResponseWriter(head_);
  if (surplus_) response_.CloseAfter();
  if (auto refusal = site_.guard.Check(head_.for_guard)) return refusal;
  if (!parser_->done() || !IsProbe(head_.path)) {
    StartRecord();
    if (auto refusal = CheckClient()) return refusal;
  }
  if (head_.compressed) {
    return HttpRefusal{415, "Content-Encoding: compressed bodies are refused"};
  }
  request_ = std::make_shared<HeldRequest>(site_);
  read_deadline_ = Clock::now() + site_.options.client_timeout;
  return std::nullopt;
}

std::optional<HttpRefusal> Connection::CheckClient() const {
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

void Connection::StartRecord() {
  record_ = std::make_shared<RequestRecord>(
      RequestRecord::Arrival{.protocol = "http",
                             .peer = socket_->peer(),
                             .route = head_.path,
                             .id = head_.request_id});
  response_.set_request_id(record_->id());
}

void Connection::Dispatch() {
  request_->method = head_.method == "HEAD" ? "GET" : head_.method;
  request_->path = head_.path;
  request_->body = parser_->ReleaseBody();
  StopParsing();
  exchange_ = std::make_shared<HttpExchange>(site_, weak_from_this(), record_);
  ++site_.open_requests;
  site_.handler.Handle(std::move(request_), exchange_);
}

void Connection::Refuse(const HttpRefusal& refusal) {
  if (!record_) StartRecord();
  request_.reset();
  response_.CloseAfter();
  hanging_up_ = true;
  input_.clear();
  StopParsing();
  Reply(refusal.status, kJsonType,
        site_.handler.DescribeRefusal(refusal.status, refusal.why));
}

void Connection::StopParsing() {
  parser_.reset();
  input_.shrink_to_fit();
  read_deadline_ = kNever;
}

void Connection::Write() {
  if (writing_) return;
  writing_ = std::exchange(queued_, {});
  writing_callbacks_.swap(queued_callbacks_);
  last_write_ = Clock::now();
  socket_->WriteAll(*writing_, Then(&Connection::OnWritten));
}

void Connection::OnWritten(size_t /*bytes*/) {
  writing_.reset();
  for (const auto& sent : std::exchange(writing_callbacks_, {})) sent();
  if (!queued_.empty() || !queued_callbacks_.empty()) return Write();
  if (!response_.complete()) return;

  EndRequest();
  if (response_.keeps_alive()) {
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

void Connection::EndRequest() {
  if (const auto record = std::exchange(record_, nullptr)) record->End();
  if (std::exchange(exchange_, nullptr)) --site_.open_requests;
}

}  // namespace kdtree
