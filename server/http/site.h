#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <set>

#include "server/http/browser_guard.h"
#include "server/http/exchange.h"
#include "server/http/listener.h"

namespace kdtree {

class Connection;

// What the connections of one listener share.
struct Site {
  using Duration = std::chrono::steady_clock::duration;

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
