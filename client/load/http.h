#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "client/load/endpoint.h"

namespace kdtree::load {

// Blocking calls to one HTTP server, never through a proxy, on connections that
// are kept for the next call. Thread-safe.
class HttpClient {
 public:
  using OnBytes = std::function<absl::Status(std::string_view)>;

  explicit HttpClient(const EndpointOptions& options);

  // POSTs `json`, or GETs if it is empty. `on_bytes` takes the body of a 200
  // answer as it arrives, and ends the call if it fails. Any other answer is an
  // error that quotes its start.
  absl::Status Call(const std::string& url, const std::string& json,
                    const OnBytes& on_bytes);

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;

  Handle TakeHandle();

  const EndpointOptions options_;
  std::mutex mutex_;
  std::vector<Handle> idle_;  // Each holds a connection.
};

}  // namespace kdtree::load
