#include "server/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/check.h"

namespace kdtree {

ApiKeys::ApiKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) digests_.push_back(Hash(key));
}

absl::Status ApiKeys::Check(absl::string_view authorization) const {
  if (digests_.empty()) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError(
        "this server needs an API key, sent as a bearer token");
  }
  const Digest given =
      Hash(absl::StripAsciiWhitespace(authorization.substr(kScheme.size())));
  bool known = false;
  for (const Digest& digest : digests_) {
    known |= CRYPTO_memcmp(given.data(), digest.data(), given.size()) == 0;
  }
  return known ? absl::OkStatus()
               : absl::UnauthenticatedError("the API key is wrong");
}

ApiKeys::Digest ApiKeys::Hash(absl::string_view key) {
  Digest digest;
  CHECK(SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(),
               digest.data()) != nullptr);
  return digest;
}

}  // namespace kdtree
