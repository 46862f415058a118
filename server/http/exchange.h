// One HTTP request and its response, as a handler sees them.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"

namespace kdtree {

class Connection;
class RequestRecord;
struct Site;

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

  HttpExchange(Site& site, std::weak_ptr<Connection> connection,
               std::shared_ptr<RequestRecord> record);

  void Reply(int status, std::string json);
  void ReplyText(std::string text);  // For Prometheus.

  // Adds to a stream of server-sent events. `sent`, if not null, is called once
  // the socket has taken them, and never if the connection closes first.
  void SendEvents(std::string events, std::function<void()> sent);
  void EndEvents(std::string events);

  // Calls `cancel` when the client hangs up or the server stops before the
  // response has ended; at once, if that has happened already.
  void OnCancel(Cancel cancel);
  absl::Status cancelled() const;  // OK until then.

  // Null for a probe.
  const std::shared_ptr<RequestRecord>& record() const { return record_; }

 private:
  friend class Connection;

  void CancelWith(const absl::Status& why);

  // Runs `task` on the listener's thread, unless the connection has closed.
  void Post(std::function<void(Connection&)> task);

  Site& site_;
  const std::weak_ptr<Connection> connection_;
  const std::shared_ptr<RequestRecord> record_;

  mutable std::mutex mutex_;
  Cancel cancel_;
  absl::Status cancelled_;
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
