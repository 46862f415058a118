#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"

namespace kdtree {

// A listening socket that counts its connections, though another owns them.
// gRPC's own has no limit, and stops for good if descriptors run out once.
class Acceptor {
 public:
  // Owns the non-blocking socket that it is given.
  using Adopt = std::function<void(int socket)>;

  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(
      const std::string& host, int port);

  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

  int port() const { return port_; }

  // Call once. From a thread of its own, passes each connection to `adopt`, or
  // closes it if `max_connections` are still open.
  void Start(size_t max_connections, Adopt adopt);

 private:
  explicit Acceptor(int listener) : listener_(listener) {}

  void ForgetClosed();

  const int listener_;
  int port_ = 0;
  // Inodes by descriptor. Once closed, a descriptor has none, or another.
  std::map<int, ino_t> connections_;
  std::jthread thread_;
};

}  // namespace kdtree
