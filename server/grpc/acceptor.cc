#include "server/grpc/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <utility>

#include "server/address.h"
#include "server/limits.h"

namespace kdtree {
namespace {

// With no descriptor to spare, trying again at once would only spin.
constexpr std::chrono::milliseconds kPause(10);

bool SetOption(int socket, int level, int name, int value) {
  return setsockopt(socket, level, name, &value, sizeof value) == 0;
}

// 0 if it is not open.
ino_t Inode(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(
    const std::string& host, int port) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(WithoutBrackets(host).c_str(),
                      std::to_string(port).c_str(), &hints, &found)) {
    return absl::UnavailableError(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address(
      found, freeaddrinfo);

  const int listener =
      socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::unique_ptr<Acceptor> acceptor(new Acceptor(listener));
  if (listener < 0 || !SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1) ||
      bind(listener, address->ai_addr, address->ai_addrlen) != 0 ||
      listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, address->ai_addr, &address->ai_addrlen) != 0) {
    return absl::UnavailableError(std::generic_category().message(errno));
  }
  // Both families keep the port in the same place.
  acceptor->port_ =
      ntohs(reinterpret_cast<const sockaddr_in*>(address->ai_addr)->sin_port);
  return acceptor;
}

Acceptor::~Acceptor() {
  thread_.request_stop();
  shutdown(listener_, SHUT_RDWR);  // Wakes the thread.
  thread_ = {};
  close(listener_);
}

void Acceptor::Start(size_t max_connections, Adopt adopt) {
  thread_ = std::jthread([this, max_connections, adopt = std::move(adopt)](
                             const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const int socket =
          accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (socket < 0) {
        std::this_thread::sleep_for(kPause);
        continue;
      }
      if (connections_.size() >= max_connections) ForgetClosed();
      if (connections_.size() >= max_connections) {
        close(socket);
        continue;
      }
      connections_[socket] = Inode(socket);
      SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
      // A ping cannot find a dead client from behind a write that is stuck.
      SetOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT,
                std::chrono::milliseconds(kClientTimeout).count());
      adopt(socket);
    }
  });
}

void Acceptor::ForgetClosed() {
  std::erase_if(connections_, [](const auto& connection) {
    return Inode(connection.first) != connection.second;
  });
}

}  // namespace kdtree
