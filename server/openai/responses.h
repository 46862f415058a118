// From the server's own types to the JSON of OpenAI's API.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "nlohmann/json_fwd.hpp"
#include "server/openai/requests.h"

namespace kdtree {

// Writes the answer to one Completion. Its choices are the `n` answers to the
// first prompt, then those to the second, and so on.
class AnswerWriter {
 public:
  // `requests` has one for each choice. `tokenizer` may be null.
  AnswerWriter(const Completion& asked, std::span<const Request> requests,
               const std::string& id, const std::string& model_name,
               const Tokenizer* tokenizer);

  // A stream is the events of every delta, and then the last events. Those of
  // one delta may be empty.
  std::string Events(int index, const Delta& delta);
  std::string LastEvents() const;

  // Any other answer has one delta for each choice.
  void Keep(int index, const Delta& whole);
  std::string Whole() const;

 private:
  using Json = nlohmann::json;

  struct Choice {
    std::string echo;  // The prompt, until it has been sent.
    // Its first token, if the rest are scored.
    std::optional<int32_t> unscored;
    int64_t text_offset = 0;  // In characters.
    Usage usage;
    std::string kept;
  };

  std::string Event(int index, const Json& choice) const;
  std::string ChatEvent(int index, Json piece, Json logprobs,
                        Json finish_reason) const;
  std::string RoleEvents() const;

  // The `delta` objects of a chat's events.
  static std::vector<Json> ChatPieces(const Delta& delta);

  Json ChatLogprobs(const Delta& delta) const;
  Json TextLogprobs(Choice& choice, const Delta& delta) const;
  Json TextChoice(int index, const Delta& delta);
  std::string Spell(int32_t token) const;

  static void Count(const Delta& delta, Choice& choice);
  Usage TotalUsage() const;

  // The whole object around `choices`, which are JSON text.
  std::string Wrap(const std::string& choices, const Usage* usage) const;

  const bool chat_;
  const int n_;
  const bool include_usage_;
  const bool continuous_usage_;
  const Tokenizer* const tokenizer_;
  std::string head_;  // What every object starts with.
  std::vector<Choice> choices_;
  bool begun_ = false;  // The stream.
};

int HttpStatusOf(const absl::Status& error);
std::string ErrorJson(int http_status, const std::string& message);
std::string ErrorJson(const absl::Status& error);

std::string AsEvent(const std::string& data);

std::string ModelsJson(const std::string& name, const ModelInfo& info,
                       int64_t created);
std::string TokensJson(const std::vector<int32_t>& tokens,
                       const ModelInfo& info);
std::string PromptJson(const std::string& text);
std::string TokenizerJson(const Tokenizer& tokenizer);

}  // namespace kdtree
