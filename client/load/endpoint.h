// A server under test, over either protocol.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/client.h"
#include "kdtree/v1/inference.pb.h"

namespace kdtree::load {

struct Query {
  std::string PlainPrompt() const {
    std::string prompt;
    for (const v1::ChatMessage& message : messages) prompt += message.content();
    return prompt;
  }

  bool chat = false;  // Otherwise the server gets PlainPrompt().
  std::vector<v1::ChatMessage> messages;
  std::vector<v1::Tool> tools;
  int max_tokens = 0;
  float temperature = 0;
  bool ignore_eos = false;
  std::string cache_salt;
};

// Takes each part of an answer at the moment that it arrives.
using OnChunk =
    std::function<void(const std::string& reasoning, const std::string& text)>;

class Endpoint {
 public:
  virtual ~Endpoint() = default;

  // The model and the address, for a report.
  virtual std::string name() const = 0;

  // Blocks until the answer has ended. Thread-safe.
  virtual absl::StatusOr<v1::Usage> Stream(const Query& query,
                                           const OnChunk& on_chunk) = 0;
};

struct EndpointOptions {
  std::string target;  // For gRPC.
  std::string url;     // For the OpenAI API, which is used if this is set.
  std::string model;   // For the OpenAI API. Empty: the first that it lists.
  std::string extra_body = "{}";  // For the OpenAI API: a JSON merge patch.
  std::string api_key;
  std::optional<Tls> tls;
  bool disable_speculation = false;
  std::chrono::seconds timeout{600};  // For a whole request.
};

// Each asks the server for its model, and so fails if there is no server.
absl::StatusOr<std::unique_ptr<Endpoint>> ConnectGrpc(
    const EndpointOptions& options);
absl::StatusOr<std::unique_ptr<Endpoint>> ConnectOpenAi(
    const EndpointOptions& options);

}  // namespace kdtree::load
