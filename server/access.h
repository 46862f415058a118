// Who may call the server.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "base/tls.h"

namespace kdtree {

// The check that both protocols make. With no keys, it lets everybody in.
class ApiKeys {
 public:
  ApiKeys() = default;
  explicit ApiKeys(const std::vector<std::string>& keys);

  bool empty() const { return digests_.empty(); }

  // UNAUTHENTICATED unless `authorization`, the value of that header, is
  // "Bearer KEY". Its time does not depend on how much of a key is right.
  absl::Status Check(absl::string_view authorization) const;

 private:
  // Keys are compared by SHA-256, which hides their lengths too.
  using Digest = std::array<unsigned char, 32>;

  static Digest Hash(absl::string_view key);

  std::vector<Digest> digests_;
};

// The same for both protocols.
struct Access {
  bool needs_certificate() const { return tls && !tls->authorities.empty(); }

  ApiKeys keys;
  std::optional<Tls> tls;
};

}  // namespace kdtree
