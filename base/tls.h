// What one end of a TLS connection shows, and whom it trusts.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kdtree {

// Each is PEM text, or empty.
struct Tls {
  std::string certificates;  // Our own first, then the rest of its chain.
  std::string key;
  std::string authorities;  // That may sign the other end's certificate.
};

// The same as paths. REQUIRES: the first two are both given, or neither.
struct TlsFiles {
  std::string certificates;
  std::string key;
  std::string authorities;
};

// Refuses, naming the file, what would otherwise fail only at a handshake.
absl::StatusOr<Tls> ReadTls(const TlsFiles& files);

}  // namespace kdtree
