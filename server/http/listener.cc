// The only file that includes Asio's sockets, which are slow to compile.

#include "server/http/listener.h"

#include <fcntl.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/file.h"
#include "server/address.h"
#include "server/http/connection.h"
#include "server/http/site.h"
#include "server/http/socket.h"

namespace kdtree {
namespace {

namespace asio = boost::asio;
namespace ssl = asio::ssl;
using Clock = std::chrono::steady_clock;
using Error = boost::system::error_code;
using Tcp = asio::ip::tcp;

// How long a stopping server lets the errors of open requests get out.
constexpr std::chrono::milliseconds kLinger(250);

std::string Spell(const Tcp::endpoint& endpoint) {
  return (std::ostringstream() << endpoint).str();
}

class AsioSocket final : public Socket {
 public:
  // Without `tls`, it speaks plain text.
  AsioSocket(Tcp::socket socket, std::optional<ssl::context>& tls)
      : tcp_(std::move(socket)) {
    Error ignored;
    tcp_.set_option(Tcp::no_delay(true), ignored);
    peer_ = Spell(tcp_.remote_endpoint(ignored));
    if (tls) tls_.emplace(tcp_, *tls);
  }

  void Handshake(Done done) override {
    if (!tls_) return done(true, 0);
    tls_->async_handshake(ssl::stream_base::server, Handler{std::move(done)});
  }

  void ReadSome(std::span<char> into, Done done) override {
    const asio::mutable_buffer buffer(into.data(), into.size());
    tls_ ? tls_->async_read_some(buffer, Handler{std::move(done)})
         : tcp_.async_read_some(buffer, Handler{std::move(done)});
  }

  void WriteAll(std::string_view bytes, Done done) override {
    const asio::const_buffer buffer(bytes.data(), bytes.size());
    tls_ ? asio::async_write(*tls_, buffer, Handler{std::move(done)})
         : asio::async_write(tcp_, buffer, Handler{std::move(done)});
  }

  void EndWriting() override {
    Error ignored;
    tcp_.shutdown(Tcp::socket::shutdown_send, ignored);
  }

  void Close() override {
    Error ignored;
    tcp_.close(ignored);
  }

  bool open() const override { return tcp_.is_open(); }
  const std::string& peer() const override { return peer_; }

  // Any other certificate has failed the handshake.
  bool certified() override {
    return tls_ && SSL_get0_peer_certificate(tls_->native_handle()) != nullptr;
  }

 private:
  struct Handler {
    void operator()(Error error, size_t bytes = 0) const {
      done(!error, bytes);
    }

    Done done;
  };

  Tcp::socket tcp_;
  std::optional<ssl::stream<Tcp::socket&>> tls_;
  std::string peer_;
};

// A client without a certificate gets through the handshake, to make probes.
Error Configure(const Tls& tls, ssl::context& context) {
  SSL_CTX* native = context.native_handle();
  SSL_CTX_set_min_proto_version(native, TLS1_2_VERSION);
  // As gRPC: only ciphers with forward secrecy and authentication.
  SSL_CTX_set_cipher_list(native, "ECDHE+AESGCM:ECDHE+CHACHA20");
  // No resumption, so that a client's certificate is checked every time.
  SSL_CTX_set_options(native, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_session_cache_mode(native, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_num_tickets(native, 0);

  Error error;
  context.use_certificate_chain(asio::buffer(tls.certificates), error);
  if (!error)
    context.use_private_key(asio::buffer(tls.key), context.pem, error);
  if (error || tls.authorities.empty()) return error;
  context.add_certificate_authority(asio::buffer(tls.authorities), error);
  if (!error) context.set_verify_mode(ssl::verify_peer, error);
  return error;
}

// Asio would let a process that the server starts keep its sockets open.
void CloseOnExec(int descriptor) { fcntl(descriptor, F_SETFD, FD_CLOEXEC); }

class AsioListener final : public HttpListener {
 public:
  AsioListener(const HttpOptions& options, HttpHandler& handler)
      : site_{.options = options,
              .handler = handler,
              .post = [this](std::function<void()> task) {
                asio::post(io_, std::move(task));
              }} {}

  Error Secure(const Tls& tls) {
    return Configure(tls, tls_.emplace(ssl::context::tls_server));
  }

  Error Start() {
    const HttpOptions& options = site_.options;
    const std::string host = WithoutBrackets(options.host);
    Error error;
    const auto found = Tcp::resolver(io_).resolve(
        host, absl::StrCat(options.port), Tcp::resolver::passive, error);
    if (!error) endpoint_ = found.begin()->endpoint();
    if (!error) acceptor_.open(endpoint_.protocol(), error);
    if (!error) acceptor_.set_option(Tcp::acceptor::reuse_address(true), error);
    if (!error) acceptor_.bind(endpoint_, error);
    if (!error) acceptor_.listen(Tcp::acceptor::max_listen_connections, error);
    if (!error) endpoint_ = acceptor_.local_endpoint(error);
    if (error) return error;

    CloseOnExec(acceptor_.native_handle());
    site_.guard = {.allowed_hosts = options.allowed_hosts,
                   .allow_any_host = options.allowed_hosts.empty() &&
                                     !endpoint_.address().is_loopback()};
    site_.guard.allowed_hosts.push_back(host);
    Sweep();
    thread_ = std::thread([this] { io_.run(); });
    return {};
  }

  std::string address() const override { return Spell(endpoint_); }

  int open_requests() const override { return site_.open_requests; }

  void Stop() override {
    asio::post(io_, [this] {
      for (const auto& connection : site_.connections) {
        connection->Cancel(
            absl::UnavailableError("the server is shutting down"));
      }
    });
    const Clock::time_point deadline = Clock::now() + kLinger;
    while (open_requests() > 0 && Clock::now() < deadline) {
      std::this_thread::sleep_for(kLinger / 50);
    }
    io_.stop();
    thread_.join();
    for (const auto& connection : std::set(site_.connections)) {
      connection->Close();
    }
  }

 private:
  void Accept() {
    accepting_ = true;
    acceptor_.async_accept([this](Error error, Tcp::socket socket) {
      // With no descriptor to spare, trying again at once would only spin.
      accepting_ = false;
      if (error) return;
      Accept();
      // Even a refusal takes memory, so in a flood some get none.
      if (site_.connections.size() >= 2 * site_.options.max_connections) return;
      CloseOnExec(socket.native_handle());
      Connection::Open(site_,
                       std::make_unique<AsioSocket>(std::move(socket), tls_));
    });
  }

  void Sweep() {
    if (!accepting_) Accept();
    const Clock::time_point now = Clock::now();
    for (auto next = site_.connections.begin();
         next != site_.connections.end();) {
      const std::shared_ptr<Connection> connection = *next++;
      connection->Sweep(now);  // It may leave the set.
    }
    sweeper_.expires_after(site_.sweep_period());
    sweeper_.async_wait([this](Error) { Sweep(); });
  }

  Site site_;
  std::optional<ssl::context> tls_;
  // With a concurrency hint of 1, a task posted from another thread could
  // overtake an earlier one from its own.
  asio::io_context io_;
  Tcp::endpoint endpoint_;
  Tcp::acceptor acceptor_{io_};
  bool accepting_ = false;
  asio::steady_timer sweeper_{io_};
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpListener>> HttpListener::Listen(
    const HttpOptions& options, HttpHandler& handler) {
  RaiseOpenFileLimit();
  auto listener = std::make_unique<AsioListener>(options, handler);
  if (const std::optional<Tls>& tls = options.access.tls) {
    if (const Error error = listener->Secure(*tls)) {
      return absl::InvalidArgumentError(
          "cannot use the files for TLS (--ssl-certfile, --ssl-keyfile, "
          "--ssl-ca-certs): " +
          error.message());
    }
  }
  if (const Error error = listener->Start()) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", options.host, ":", options.port,
                     " (--host, --http-port): ", error.message()));
  }
  return listener;
}

}  // namespace kdtree
