// A blocking client for kdtree.v1.Inference.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/tls.h"
#include "kdtree/v1/inference.pb.h"

namespace kdtree {

// Thread-safe. It connects on the first call, and never through a proxy. An
// error has the code and message that the server gave.
class Client {
 public:
  // `target` is HOST:PORT. Every call carries `api_key`, unless it is empty.
  // A `tls` with no authorities trusts those of the system.
  explicit Client(const std::string& target, const std::string& api_key = "",
                  const std::optional<Tls>& tls = std::nullopt);
  ~Client();

  absl::StatusOr<v1::GenerateResponse> Generate(
      const v1::GenerateRequest& request) const;

  // Calls `on_delta` on this thread for each part of the answer. If it returns
  // an error, the request is cancelled and that error is the result. With a
  // `timeout`, an answer that takes longer ends with DeadlineExceeded.
  absl::Status Stream(
      const v1::GenerateRequest& request,
      const std::function<absl::Status(const v1::GenerateResponse&)>& on_delta,
      std::optional<std::chrono::milliseconds> timeout = std::nullopt) const;

  absl::StatusOr<v1::TokenizeResponse> Tokenize(
      const v1::TokenizeRequest& request) const;

  absl::StatusOr<v1::DetokenizeResponse> Detokenize(
      const v1::DetokenizeRequest& request) const;

  absl::StatusOr<v1::GetModelInfoResponse> GetModelInfo() const;

 private:
  class Connection;

  std::unique_ptr<Connection> connection_;
};

}  // namespace kdtree
