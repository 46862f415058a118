#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "server/http/exchange.h"
#include "server/http/listener.h"
#include "server/openai/requests.h"
#include "server/request/intake.h"

namespace kdtree {

struct OpenAiOptions {
  HttpOptions http;
  bool replace_images = false;  // With a note, instead of refusing them.
};

// OpenAI's HTTP API. Like GrpcServer, it listens before there is an engine, and
// outside Serve..Drain all but liveness and metrics get 503.
class OpenAiServer final : private HttpHandler {
 public:
  static absl::StatusOr<std::unique_ptr<OpenAiServer>> Listen(
      const OpenAiOptions& options);

  // Ends the requests that are still open with an error.
  ~OpenAiServer() override;

  // HOST:PORT, with the port that was bound.
  std::string address() const { return listener_->address(); }

  // Call once. `engine` must outlive the server.
  void Serve(Engine& engine, std::string model_name);

  // Refuses new requests from now on. Open ones carry on.
  void Drain() { intake_.Close(); }

  int open_requests() const { return listener_->open_requests(); }

 private:
  using Exchange = std::shared_ptr<HttpExchange>;

  OpenAiServer() = default;

  void Handle(std::shared_ptr<const HttpRequest> request,
              Exchange exchange) override;
  std::string DescribeRefusal(int status,
                              const std::string& why) const override;

  // The routes. Each answers on `exchange`, or returns an error to send.
  absl::Status Ready(const std::string& body, const Exchange& exchange);
  absl::Status Live(const std::string& body, const Exchange& exchange);
  absl::Status Scrape(const std::string& body, const Exchange& exchange);
  absl::Status ListModels(const std::string& body, const Exchange& exchange);
  template <Completion::Kind kKind>
  absl::Status Complete(const std::string& body, const Exchange& exchange);
  absl::Status Tokenize(const std::string& body, const Exchange& exchange);
  absl::Status Detokenize(const std::string& body, const Exchange& exchange);
  absl::Status DescribeTokenizer(const std::string& body,
                                 const Exchange& exchange);

  RequestReader reader_;
  int64_t serving_since_ = 0;
  std::unique_ptr<HttpListener> listener_;
  Intake intake_;  // Last, so that its threads end while exchanges are usable.
};

}  // namespace kdtree
