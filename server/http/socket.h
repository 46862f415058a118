#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace kdtree {

// The bytes to and from one client, with or without TLS. Use it only on the
// listener's thread. One read and one write may be pending together, and the
// socket and their memory must last until they are done.
class Socket {
 public:
  using Done = std::function<void(bool ok, size_t bytes)>;

  virtual ~Socket() = default;

  // Comes before any read or write.
  virtual void Handshake(Done done) = 0;

  virtual void ReadSome(std::span<char> into, Done done) = 0;
  virtual void WriteAll(std::string_view bytes, Done done) = 0;
  virtual void EndWriting() = 0;
  virtual void Close() = 0;

  virtual bool open() const = 0;
  virtual const std::string& peer() const = 0;  // HOST:PORT.

  // Whether the client showed a certificate from one of our authorities.
  virtual bool certified() = 0;
};

}  // namespace kdtree
