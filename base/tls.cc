#include "base/tls.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "base/file.h"
#include "base/status.h"

namespace kdtree {
namespace {

// Five times a system's whole bundle of authorities.
constexpr size_t kMaxPemBytes = size_t{1} << 20;

using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;
using Key = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

template <typename Pointer, typename Reader>
Pointer ParseFirst(const std::string& pem, Reader read,
                   typename Pointer::deleter_type free) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  char passphrase[] = "";  // Or OpenSSL would ask the terminal for one.
  return {read(source.get(), nullptr, nullptr, passphrase), free};
}

absl::StatusOr<Certificate> ReadCertificates(const std::string& path,
                                             std::string& pem) {
  ASSIGN_OR_RETURN(pem, ReadTextFile(path, kMaxPemBytes));
  auto first = ParseFirst<Certificate>(pem, PEM_read_bio_X509, X509_free);
  if (first != nullptr) return first;
  return absl::InvalidArgumentError(path + ": holds no certificate in PEM");
}

}  // namespace

absl::StatusOr<Tls> ReadTls(const TlsFiles& files) {
  Tls tls;
  if (!files.authorities.empty()) {
    RETURN_IF_ERROR(
        ReadCertificates(files.authorities, tls.authorities).status());
  }
  if (files.certificates.empty()) return tls;

  ASSIGN_OR_RETURN(const Certificate own,
                   ReadCertificates(files.certificates, tls.certificates));
  if (X509_cmp_current_time(X509_get0_notAfter(own.get())) < 0) {
    return absl::InvalidArgumentError(files.certificates + ": has expired");
  }
  ASSIGN_OR_RETURN(tls.key, ReadTextFile(files.key, kMaxPemBytes));
  const auto key =
      ParseFirst<Key>(tls.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (key == nullptr) {
    return absl::InvalidArgumentError(
        files.key + ": holds no private key in PEM, or it has a passphrase");
  }
  if (X509_check_private_key(own.get(), key.get()) != 1) {
    return absl::InvalidArgumentError(files.key +
                                      ": is not the key of the first "
                                      "certificate in " +
                                      files.certificates);
  }
  return tls;
}

}  // namespace kdtree
