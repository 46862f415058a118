#include "server/ranks/secret.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/file.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr size_t kLeastBytes = 16;
constexpr size_t kMostBytes = 4096;  // What any pipe holds.

unsigned char* Unsigned(std::string& bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

}  // namespace

std::string RandomToken() {
  std::string bytes(32, '\0');
  CHECK(RAND_bytes(Unsigned(bytes), std::ssize(bytes)) == 1);
  return absl::BytesToHexString(bytes);
}

absl::StatusOr<Secret> Secret::Read(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path, /*max_bytes=*/1 << 20));
  absl::StripAsciiWhitespace(&text);
  if (text.size() >= kLeastBytes && text.size() <= kMostBytes) {
    return Secret(std::move(text));
  }
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(), ": the secret has ", text.size(), " bytes, but must have ",
      kLeastBytes, " to ", kMostBytes, "; `openssl rand -hex 32` makes one"));
}

std::string Secret::Prove(Role role, std::string_view challenge) const {
  std::string message = role == Role::kLeader ? "leader" : "follower";
  message += challenge;
  std::string proof(SHA256_DIGEST_LENGTH, '\0');
  CHECK(HMAC(EVP_sha256(), text_.data(), std::ssize(text_), Unsigned(message),
             message.size(), Unsigned(proof), nullptr) != nullptr);
  return proof;
}

bool Secret::Verify(Role role, std::string_view challenge,
                    std::string_view proof) const {
  const std::string right = Prove(role, challenge);
  return proof.size() == right.size() &&
         CRYPTO_memcmp(proof.data(), right.data(), right.size()) == 0;
}

}  // namespace kdtree
