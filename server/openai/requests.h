// From the JSON of OpenAI's API to the server's own types. This checks types
// and refuses what is not supported; values are the validator's to judge.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/request/validator.h"

namespace kdtree {

// A request to /v1/chat/completions or /v1/completions.
struct Completion {
  enum class Kind { kChat, kText };

  Kind kind = Kind::kChat;
  ClientRequest settings;  // All but the prompt.
  std::vector<Prompt> prompts;
  int n = 1;  // Choices for each prompt.
  bool echo = false;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  // The client's names for fields that the validator calls otherwise.
  std::vector<std::pair<std::string, std::string>> renamed;
};

// Each error starts with the field at fault. One about `model` is NotFound.
struct RequestReader {
  absl::StatusOr<Completion> ReadCompletion(std::string_view body,
                                            Completion::Kind kind) const;
  absl::StatusOr<Prompt> ReadTokenize(std::string_view body) const;
  absl::StatusOr<std::vector<int32_t>> ReadDetokenize(
      std::string_view body) const;

  std::string model_name;
  bool replace_images = false;
};

}  // namespace kdtree
