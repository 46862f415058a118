#include "server/address.h"

#include <netdb.h>
#include <netinet/in.h>

#include "absl/strings/str_cat.h"

namespace kdtree {
namespace {

bool IsLoopbackAddress(const sockaddr* address) {
  if (address->sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(
        &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  }
  const in_addr ipv4 = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

}  // namespace

std::string WithoutBrackets(std::string host) {
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  return host;
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_ipv6 =
      host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_ipv6 ? absl::StrCat("[", host, "]:", port)
                   : absl::StrCat(host, ":", port);
}

bool IsLoopback(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(WithoutBrackets(host).c_str(), nullptr, &hints, &found) !=
      0) {
    return false;
  }
  bool all = true;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    all &= IsLoopbackAddress(one->ai_addr);
  }
  freeaddrinfo(found);
  return all;
}

}  // namespace kdtree
