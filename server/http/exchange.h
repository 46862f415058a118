// One HTTP request and its response, as a handler sees them.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"

namespace kdtree {

class RequestRecord;

struct HttpRequest {
  std::string method;  // HEAD arrives as GET.
  std::string path;    // Without the query.
  std::string body;
};

// A response is one Reply, or any number of SendEvents and then EndEvents.
// Thread-safe, and nothing here waits for the client.
class HttpExchange {
 public:
  using Cancel = std::function<void(const absl::Status&)>;

  virtual ~HttpExchange() = default;

  virtual void Reply(int status, std::string json) = 0;
  virtual void ReplyText(std::string text) = 0;  // For Prometheus.

  // Adds to a stream of server-sent events. `sent`, if not null, is called once
  // the socket has taken them, and never if the connection closes first.
  virtual void SendEvents(std::string events, std::function<void()> sent) = 0;
  virtual void EndEvents(std::string events) = 0;

  // Calls `cancel` when the client hangs up or the server stops before the
  // response has ended; at once, if that has happened already.
  virtual void OnCancel(Cancel cancel) = 0;
  virtual absl::Status cancelled() const = 0;  // OK until then.

  // Null for a probe.
  virtual std::shared_ptr<RequestRecord> record() const = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Must not block. A large request counts against the server's limit on
  // buffered bytes for as long as `request` is held.
  virtual void Handle(std::shared_ptr<const HttpRequest> request,
                      std::shared_ptr<HttpExchange> exchange) = 0;

  // The JSON for a request that is refused before it gets here.
  virtual std::string DescribeRefusal(int status,
                                      const std::string& why) const = 0;
};

}  // namespace kdtree
