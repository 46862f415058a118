// What either protocol makes of a request, for the validator to judge.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/text/chat.h"

namespace kdtree {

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
  std::optional<int> prompt_logprobs;
  bool disable_speculation = false;
  std::string cache_salt;
  std::optional<std::string> json_schema;  // That the answer's text must fit.
};

// The schema that is meant by "json_object".
inline constexpr char kAnyJsonObject[] = R"({"type": "object"})";

}  // namespace kdtree
