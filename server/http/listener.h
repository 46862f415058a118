#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/access.h"
#include "server/http/exchange.h"
#include "server/limits.h"

namespace kdtree {

// A probe is a request for one of these, with no body. It needs no key or
// certificate, and is neither logged nor counted.
inline constexpr char kReadyPath[] = "/health";
inline constexpr char kLivePath[] = "/health/live";
inline constexpr char kMetricsPath[] = "/metrics";

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 picks a free one.
  // Names that a request's Host may have. With none, a server on loopback takes
  // only local names, and any other server takes all.
  std::vector<std::string> allowed_hosts;
  Access access;
  size_t max_connections = kMaxHttpConnections;
  std::chrono::milliseconds client_timeout = kClientTimeout;
};

// HTTP/1.1 for JSON and server-sent events. One thread serves every connection.
class HttpListener {
 public:
  // `handler` must last until Stop has returned.
  static absl::StatusOr<std::unique_ptr<HttpListener>> Listen(
      const HttpOptions& options, HttpHandler& handler);

  // REQUIRES: Stop has returned, and no exchange will be used again.
  virtual ~HttpListener() = default;

  // HOST:PORT, with the port that was bound.
  virtual std::string address() const = 0;

  // Requests that the handler has been given, until their last byte is sent.
  virtual int open_requests() const = 0;

  // Cancels the open requests, gives their errors a moment to get out, and
  // closes every connection. From then on, exchanges do nothing.
  virtual void Stop() = 0;
};

}  // namespace kdtree
