#include "server/openai/responses.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/text/tokenizer.h"
#include "nlohmann/json.hpp"

namespace kdtree {
namespace {

using Json = nlohmann::json;

// JSON has no infinity. This is OpenAI's word for it.
constexpr float kLeastLogprob = -9999;

// An error may quote bytes that are not UTF-8.
std::string Dump(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

int64_t CountCharacters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char c) { return (c & 0xC0) != 0x80; });
}

float LogprobOf(const ScoredToken& scored) {
  return std::max(scored.logprob, kLeastLogprob);
}

Json FinishReasonOf(const Delta& delta) {
  return delta.finish ? FinishReasonName(delta.finish->reason) : Json();
}

Json ToJson(const Usage& usage) {
  Json json = {
      {"prompt_tokens", usage.prompt_tokens},
      {"completion_tokens", usage.completion_tokens},
      {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
      {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
  // It is known only once an answer has ended.
  if (usage.target_forwards > 0)
    json["target_forwards"] = usage.target_forwards;
  return json;
}

Json ToJson(const ToolCallDelta& call) {
  Json json;
  json["function"]["arguments"] = call.arguments;
  if (call.id.empty()) return json;
  json["id"] = call.id;
  json["type"] = "function";
  json["function"]["name"] = call.name;
  return json;
}

// vLLM's clients read the one name, and Moonshot's the other.
void SetReasoning(const std::string& reasoning, Json& message) {
  message["reasoning"] = reasoning;
  message["reasoning_content"] = reasoning;
}

Json ChatMessageOf(const Delta& whole) {
  Json message = {{"role", "assistant"}, {"content", whole.text}};
  if (whole.text.empty() && !whole.tool_calls.empty()) {
    message["content"] = nullptr;
  }
  if (!whole.reasoning.empty()) SetReasoning(whole.reasoning, message);
  for (const ToolCallDelta& call : whole.tool_calls) {
    message["tool_calls"].push_back(ToJson(call));
  }
  return message;
}

// The field that `message` starts with, or null.
Json FieldAtFault(const std::string& message) {
  const size_t end = message.find(": ");
  if (end == message.npos || message.find(' ') < end) return nullptr;
  return message.substr(0, end);
}

}  // namespace

AnswerWriter::AnswerWriter(const Completion& asked,
                           std::span<const Request> requests,
                           const std::string& id, const std::string& model_name,
                           const Tokenizer* tokenizer)
    : chat_(asked.kind == Completion::Kind::kChat),
      n_(asked.n),
      include_usage_(asked.include_usage),
      continuous_usage_(asked.include_usage && asked.continuous_usage),
      tokenizer_(tokenizer) {
  const char* object = !chat_         ? "text_completion"
                       : asked.stream ? "chat.completion.chunk"
                                      : "chat.completion";
  head_ = absl::StrFormat(
      R"({"id":"%s-%s","object":"%s","created":%d,"model":%s,"choices":[)",
      chat_ ? "chatcmpl" : "cmpl", id, object, std::time(nullptr),
      Dump(model_name));
  for (const Request& request : requests) {
    Choice& choice = choices_.emplace_back();
    choice.usage.prompt_tokens = static_cast<int>(request.prompt.size());
    if (asked.echo) choice.echo = tokenizer->Decode(request.prompt);
    if (request.prompt_logprobs) choice.unscored = request.prompt[0];
  }
}

std::string AnswerWriter::Events(int index, const Delta& delta) {
  Count(delta, choices_[index]);
  if (chat_) {
    std::string events = std::exchange(begun_, true) ? "" : RoleEvents();
    std::vector<Json> pieces = ChatPieces(delta);
    for (size_t i = 0; i < pieces.size(); ++i) {
      events += ChatEvent(
          index, std::move(pieces[i]), i == 0 ? ChatLogprobs(delta) : Json(),
          i + 1 == pieces.size() ? FinishReasonOf(delta) : Json());
    }
    return events;
  }
  const bool has_news = !delta.text.empty() || !delta.logprobs.empty() ||
                        delta.finish || tokenizer_ == nullptr;
  return has_news ? Event(index, TextChoice(index, delta)) : "";
}

std::string AnswerWriter::LastEvents() const {
  const Usage usage = TotalUsage();
  return (include_usage_ ? AsEvent(Wrap("", &usage)) : "") + AsEvent("[DONE]");
}

void AnswerWriter::Keep(int index, const Delta& whole) {
  Count(whole, choices_[index]);
  choices_[index].kept =
      Dump(chat_ ? Json{{"index", index},
                        {"message", ChatMessageOf(whole)},
                        {"logprobs", ChatLogprobs(whole)},
                        {"finish_reason", FinishReasonOf(whole)}}
                 : TextChoice(index, whole));
}

std::string AnswerWriter::Whole() const {
  std::string choices;
  for (const Choice& choice : choices_) {
    absl::StrAppend(&choices, choices.empty() ? "" : ",", choice.kept);
  }
  const Usage usage = TotalUsage();
  return Wrap(choices, &usage);
}

std::string AnswerWriter::Event(int index, const Json& choice) const {
  return AsEvent(
      Wrap(Dump(choice), continuous_usage_ ? &choices_[index].usage : nullptr));
}

std::string AnswerWriter::ChatEvent(int index, Json piece, Json logprobs,
                                    Json finish_reason) const {
  Json choice;
  choice["index"] = index;
  choice["delta"] = std::move(piece);
  choice["logprobs"] = std::move(logprobs);
  choice["finish_reason"] = std::move(finish_reason);
  return Event(index, choice);
}

// OpenAI's package takes choices to begin in order, and would count twice the
// log-probabilities in a choice's first event.
std::string AnswerWriter::RoleEvents() const {
  std::string events;
  for (int index = 0; index < std::ssize(choices_); ++index) {
    events += ChatEvent(index, {{"role", "assistant"}, {"content", ""}},
                        nullptr, nullptr);
  }
  return events;
}

// Many clients look at only one part of each event, so each gets its own.
std::vector<Json> AnswerWriter::ChatPieces(const Delta& delta) {
  std::vector<Json> pieces;
  if (!delta.reasoning.empty()) {
    SetReasoning(delta.reasoning, pieces.emplace_back());
  }
  if (!delta.text.empty()) pieces.emplace_back()["content"] = delta.text;
  for (const ToolCallDelta& call : delta.tool_calls) {
    Json json = ToJson(call);
    json["index"] = call.index;
    pieces.emplace_back()["tool_calls"].push_back(std::move(json));
  }
  if (delta.finish || (pieces.empty() && !delta.logprobs.empty())) {
    pieces.push_back(Json::object());
  }
  return pieces;
}

Json AnswerWriter::ChatLogprobs(const Delta& delta) const {
  const auto describe = [this](const ScoredToken& scored) {
    const std::string_view bytes = tokenizer_->Bytes(scored.token);
    return Json{{"token", Spell(scored.token)},
                {"logprob", LogprobOf(scored)},
                {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  };
  Json logprobs;
  for (const TokenLogprobs& place : delta.logprobs) {
    Json entry = describe(place.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const ScoredToken& scored : place.top) top.push_back(describe(scored));
    logprobs["content"].push_back(std::move(entry));
  }
  return logprobs;
}

Json AnswerWriter::TextLogprobs(Choice& choice, const Delta& delta) const {
  Json logprobs;
  const auto add = [&](int32_t token, Json logprob, Json top) {
    logprobs["tokens"].push_back(Spell(token));
    logprobs["token_logprobs"].push_back(std::move(logprob));
    logprobs["top_logprobs"].push_back(std::move(top));
    logprobs["text_offset"].push_back(choice.text_offset);
    if (tokenizer_ == nullptr) return;
    choice.text_offset += CountCharacters(tokenizer_->Bytes(token));
  };
  if (const auto first = std::exchange(choice.unscored, std::nullopt)) {
    add(*first, nullptr, nullptr);
  }
  for (const auto* places : {&delta.prompt_logprobs, &delta.logprobs}) {
    for (const TokenLogprobs& place : *places) {
      // Of tokens that are spelled alike, the likeliest stands for all.
      Json top;
      for (const ScoredToken& scored : place.top) {
        top.emplace(Spell(scored.token), LogprobOf(scored));
      }
      top.emplace(Spell(place.chosen.token), LogprobOf(place.chosen));
      add(place.chosen.token, LogprobOf(place.chosen), std::move(top));
    }
  }
  return logprobs;
}

Json AnswerWriter::TextChoice(int index, const Delta& delta) {
  Choice& choice = choices_[index];
  Json json;
  json["index"] = index;
  json["text"] = std::exchange(choice.echo, {}) + delta.text;
  json["logprobs"] = TextLogprobs(choice, delta);
  json["finish_reason"] = FinishReasonOf(delta);
  if (tokenizer_ == nullptr) json["token_ids"] = delta.token_ids;
  return json;
}

std::string AnswerWriter::Spell(int32_t token) const {
  return tokenizer_ ? tokenizer_->Decode({&token, 1})
                    : absl::StrCat("token_id:", token);
}

void AnswerWriter::Count(const Delta& delta, Choice& choice) {
  choice.usage.completion_tokens += static_cast<int>(delta.token_ids.size());
  if (delta.finish) choice.usage = delta.finish->usage;
}

// A prompt counts once, however many choices it has.
Usage AnswerWriter::TotalUsage() const {
  Usage total;
  for (int index = 0; const Choice& choice : choices_) {
    total.completion_tokens += choice.usage.completion_tokens;
    total.target_forwards += choice.usage.target_forwards;
    if (index++ % n_ != 0) continue;
    total.prompt_tokens += choice.usage.prompt_tokens;
    total.cached_tokens += choice.usage.cached_tokens;
  }
  return total;
}

std::string AnswerWriter::Wrap(const std::string& choices,
                               const Usage* usage) const {
  if (usage == nullptr) return absl::StrCat(head_, choices, "]}");
  return absl::StrCat(head_, choices, R"(],"usage":)", Dump(ToJson(*usage)),
                      "}");
}

int HttpStatusOf(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
      return 400;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string ErrorJson(int http_status, const std::string& message) {
  const Json field = http_status < 429 ? FieldAtFault(message) : Json();
  Json error = {{"message", message}, {"param", field}, {"code", nullptr}};
  error["type"] = http_status >= 500   ? "server_error"
                  : http_status == 429 ? "rate_limit_error"
                                       : "invalid_request_error";
  if (http_status == 401) {
    error["code"] = "invalid_api_key";
  } else if (http_status == 404 && field == "model") {
    error["code"] = "model_not_found";
  } else if (absl::StrContains(message, kContextLengthWords)) {
    error["code"] = "context_length_exceeded";
  }
  return Dump({{"error", error}});
}

std::string ErrorJson(const absl::Status& error) {
  return ErrorJson(HttpStatusOf(error), std::string(error.message()));
}

std::string AsEvent(const std::string& data) {
  return absl::StrCat("data: ", data, "\n\n");
}

std::string ModelsJson(const std::string& name, const ModelInfo& info,
                       int64_t created) {
  const Json model = {{"id", name},
                      {"object", "model"},
                      {"created", created},
                      {"owned_by", "kdtree"},
                      {"max_model_len", info.max_model_len}};
  return Dump({{"object", "list"}, {"data", Json::array({model})}});
}

std::string TokensJson(const std::vector<int32_t>& tokens,
                       const ModelInfo& info) {
  return absl::StrFormat(R"({"tokens":[%s],"count":%d,"max_model_len":%d})",
                         absl::StrJoin(tokens, ","), tokens.size(),
                         info.max_model_len);
}

std::string TokenizerJson(const Tokenizer& tokenizer) {
  const std::vector<int32_t> ends = tokenizer.end_tokens();
  return Dump(
      {{"eos_token", ends.empty() ? Json() : Json(tokenizer.Bytes(ends[0]))}});
}

std::string PromptJson(const std::string& text) {
  return Dump({{"prompt", text}});
}

}  // namespace kdtree
