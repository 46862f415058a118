// The one gate in front of the engine, for every transport. A refusal is
// InvalidArgument, and its message starts with the name of the field at fault.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "engine/text/chat.h"

namespace kdtree {

// In each refusal of a request that does not fit the context. Agents look for
// these words, and then shorten their history.
inline constexpr char kContextLengthWords[] = "maximum context length";

using Prompt =
    std::variant<std::monostate, std::string, std::vector<int32_t>, Chat>;

// A generation request as the client put it: unchecked, and with gaps.
struct ClientRequest {
  Prompt prompt;
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int32_t> top_k;
  std::optional<uint64_t> seed;
  std::optional<float> min_p;
  std::optional<float> frequency_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> repetition_penalty;
  std::map<int32_t, float> logit_bias;  // By token.
  std::optional<int> max_tokens;
  int min_tokens = 0;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  std::optional<int> logprobs;
  bool disable_speculation = false;
  std::string cache_salt;
  std::optional<std::string> json_schema;  // That the answer's text must fit.
  std::optional<int> prompt_logprobs;
};

// The schema that is meant by "json_object".
inline constexpr char kAnyJsonObject[] = R"({"type": "object"})";

// Checks `asked`, tokenises its prompt and fills its gaps. A sound request gets
// ResourceExhausted if too many are waiting already.
absl::StatusOr<Request> Validate(ClientRequest asked, const Engine& engine);

// For the requests whose answers go out together, if there are several.
absl::Status CheckPromptLogprobs(std::span<const Request> requests);

absl::StatusOr<std::vector<int32_t>> TokenizePrompt(std::string_view prompt,
                                                    const Engine& engine);

absl::StatusOr<std::vector<int32_t>> TokenizeChat(Chat chat,
                                                  const Engine& engine);

absl::StatusOr<std::string> DetokenizeIds(std::span<const int32_t> token_ids,
                                          const Engine& engine);

}  // namespace kdtree
