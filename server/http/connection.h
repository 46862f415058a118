// HTTP/1.1 with one client.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <set>

#include "absl/status/status.h"
#include "server/http/browser_guard.h"
#include "server/http/exchange.h"
#include "server/http/listener.h"
#include "server/http/socket.h"

namespace kdtree {

struct Site;

// Reads a request, writes its response, and starts over. Use it only on the
// listener's thread.
class Connection {
 public:
  using Clock = std::chrono::steady_clock;

  // Adds one to the site's connections, where it stays until it closes.
  static void Open(Site& site, std::unique_ptr<Socket> socket);

  virtual ~Connection() = default;

  // Acts on what is overdue. One timer for all connections costs less than one
  // for each write.
  virtual void Sweep(Clock::time_point now) = 0;

  // Tells the handler to end the open request, if there is one.
  virtual void Cancel(const absl::Status& why) = 0;

  virtual void Close() = 0;
};

// What the connections of one listener share.
struct Site {
  using Duration = Connection::Clock::duration;

  // Every other period is a share of the client's timeout.
  Duration sweep_period() const { return options.client_timeout / 75; }
  Duration hang_up_period() const { return 5 * sweep_period(); }
  Duration heartbeat_period() const { return 15 * sweep_period(); }

  const HttpOptions options;
  HttpHandler& handler;
  // Runs tasks on the listener's thread, in order. Any thread may call it.
  const std::function<void(std::function<void()>)> post;
  BrowserGuard guard;
  std::atomic<int> open_requests = 0;
  std::atomic<size_t> buffered_bytes = 0;
  std::set<std::shared_ptr<Connection>> connections;
};

}  // namespace kdtree
