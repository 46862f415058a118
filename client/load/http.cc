#include "client/load/http.h"

#include <curl/curl.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/file.h"
#include "base/status.h"

namespace kdtree::load {
namespace {

constexpr long kHttpOk = 200;
constexpr size_t kMaxRefusalBytes = 300;

struct Transfer {
  long code() const {
    long code = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  CURL* curl;
  const HttpClient::OnBytes& on_bytes;
  absl::Status handled;
  std::string refusal;
};

size_t Receive(char* data, size_t /*one*/, size_t size, void* context) {
  Transfer& transfer = *static_cast<Transfer*>(context);
  const std::string_view bytes(data, size);
  if (transfer.code() == kHttpOk) {
    transfer.handled = transfer.on_bytes(bytes);
  } else {
    transfer.refusal +=
        bytes.substr(0, kMaxRefusalBytes - transfer.refusal.size());
  }
  return transfer.handled.ok() ? size : 0;
}

void RequireTls(CURL* curl, const Tls& tls) {
  const auto set = [curl](CURLoption option, const std::string& pem) {
    curl_blob blob = {const_cast<char*>(pem.data()), pem.size(),
                      CURL_BLOB_COPY};
    if (!pem.empty()) curl_easy_setopt(curl, option, &blob);
  };
  set(CURLOPT_CAINFO_BLOB, tls.authorities);
  set(CURLOPT_SSLCERT_BLOB, tls.certificates);
  set(CURLOPT_SSLKEY_BLOB, tls.key);
  if (!tls.authorities.empty()) curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "https");
}

}  // namespace

HttpClient::HttpClient(const EndpointOptions& options) : options_(options) {
  CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
  RaiseOpenFileLimit();
}

absl::Status HttpClient::Call(const std::string& url, const std::string& json,
                              const OnBytes& on_bytes) {
  Handle handle = TakeHandle();
  CURL* curl = handle.get();
  curl_slist* headers =
      curl_slist_append(nullptr, "Content-Type: application/json");
  // Otherwise a long prompt would wait a round trip for permission.
  headers = curl_slist_append(headers, "Expect:");
  const absl::Cleanup release = [&] {
    curl_easy_reset(curl);
    curl_slist_free_all(headers);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(handle));
  };
  if (!options_.api_key.empty()) {
    headers = curl_slist_append(
        headers, ("Authorization: Bearer " + options_.api_key).c_str());
  }

  Transfer transfer = {.curl = curl, .on_bytes = on_bytes};
  char reason[CURL_ERROR_SIZE] = {};
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  if (options_.tls) RequireTls(curl, *options_.tls);
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, long{options_.timeout.count()});
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Receive);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason);
  if (!json.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, json.c_str());

  const CURLcode result = curl_easy_perform(curl);
  RETURN_IF_ERROR(transfer.handled);
  if (result == CURLE_OPERATION_TIMEDOUT) {
    return absl::DeadlineExceededError(url + ": timed out");
  }
  if (result != CURLE_OK) {
    // The detailed reason for a failed connection differs by its time.
    return absl::UnavailableError(absl::StrCat(url, ": ",
                                               result == CURLE_COULDNT_CONNECT
                                                   ? "no connection to a server"
                                                   : reason));
  }
  if (transfer.code() == kHttpOk) return absl::OkStatus();
  return absl::UnknownError(
      absl::StrCat(url, ": HTTP ", transfer.code(), " ", transfer.refusal));
}

HttpClient::Handle HttpClient::TakeHandle() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) idle_.emplace_back(curl_easy_init(), curl_easy_cleanup);
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  CHECK(handle != nullptr);
  return handle;
}

}  // namespace kdtree::load
