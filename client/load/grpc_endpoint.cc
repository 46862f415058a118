#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "client/load/endpoint.h"

namespace kdtree::load {
namespace {

class GrpcEndpoint final : public Endpoint {
 public:
  explicit GrpcEndpoint(const EndpointOptions& options)
      : options_(options),
        client_(options.target, options.api_key, options.tls) {}

  absl::Status FindModel() {
    ASSIGN_OR_RETURN(info_, client_.GetModelInfo());
    return absl::OkStatus();
  }

  std::string name() const override {
    return absl::StrCat(
        info_.name(), " at ", options_.target, " (gRPC, kdtree ",
        info_.version(), ", ", info_.ranks(), " x ", info_.device(),
        ", speculation ",
        options_.disable_speculation ? "off" : info_.speculation(), ")");
  }

  absl::StatusOr<v1::Usage> Stream(const Query& query,
                                   const OnChunk& on_chunk) override {
    v1::Usage usage;
    RETURN_IF_ERROR(client_.Stream(
        ToRequest(query),
        [&](const v1::GenerateResponse& delta) {
          if (delta.token_ids_size() > 0 || !delta.text().empty() ||
              !delta.reasoning().empty()) {
            on_chunk(delta.reasoning(), delta.text());
          }
          usage = delta.usage();
          return absl::OkStatus();
        },
        options_.timeout));
    return usage;
  }

 private:
  v1::GenerateRequest ToRequest(const Query& query) const {
    v1::GenerateRequest request;
    if (query.chat) {
      request.mutable_chat()->mutable_messages()->Add(query.messages.begin(),
                                                      query.messages.end());
      request.mutable_chat()->mutable_tools()->Add(query.tools.begin(),
                                                   query.tools.end());
    } else {
      request.set_prompt(query.PlainPrompt());
    }
    request.set_max_tokens(query.max_tokens);
    request.mutable_sampling()->set_temperature(query.temperature);
    request.set_ignore_eos(query.ignore_eos);
    request.set_cache_salt(query.cache_salt);
    request.set_disable_speculation(options_.disable_speculation);
    return request;
  }

  const EndpointOptions options_;
  const Client client_;
  v1::GetModelInfoResponse info_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Endpoint>> ConnectGrpc(
    const EndpointOptions& options) {
  auto endpoint = std::make_unique<GrpcEndpoint>(options);
  RETURN_IF_ERROR(endpoint->FindModel());
  return endpoint;
}

}  // namespace kdtree::load
