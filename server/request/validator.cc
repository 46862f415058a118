#include "server/request/validator.h"

#include <cmath>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/text/chat_markers.h"
#include "engine/text/chat_template.h"
#include "engine/text/tokenizer.h"
#include "server/limits.h"
#include "server/refusal.h"
#include "server/request/constraints.h"

namespace kdtree {
namespace {

// A smaller temperature is greedy in all but name, and dividing a logit by it
// could overflow.
constexpr float kMinTemperature = 1e-5f;

constexpr float kMaxBias = 100;

absl::Status CheckRange(std::string_view field, float value, float least,
                        float most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Refuse(field, "must be from ", least, " to ", most, ", not ", value);
}

absl::Status CheckIds(std::string_view field, std::span<const int32_t> ids,
                      const ModelInfo& info) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0 || ids[i] >= info.vocab_size) {
      return Refuse(field, "id ", ids[i], " at index ", i,
                    " is outside the vocabulary, 0 to ", info.vocab_size - 1);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const Tokenizer*> TokenizerFor(std::string_view field,
                                              const Engine& engine) {
  if (const Tokenizer* tokenizer = engine.tokenizer()) return tokenizer;
  return Refuse(field,
                "needs a tokenizer, and the server was started with "
                "--skip-tokenizer-init");
}

uint64_t RandomSeed() {
  thread_local absl::BitGen bits;
  return absl::Uniform<uint64_t>(bits);
}

absl::StatusOr<Sampling> ResolveSampling(const ClientRequest& asked,
                                         const ModelInfo& info) {
  const Sampling& defaults = info.default_sampling;
  const float temperature = asked.temperature.value_or(defaults.temperature);
  if (!std::isfinite(temperature) || temperature < 0) {
    return Refuse("temperature", "must be finite and at least 0, not ",
                  temperature);
  }
  const float top_p = asked.top_p.value_or(defaults.top_p);
  if (std::isnan(top_p) || top_p <= 0 || top_p > 1) {
    return Refuse("top_p", "must be above 0 and at most 1, not ", top_p);
  }
  const int32_t top_k = asked.top_k.value_or(defaults.top_k);
  if (top_k < 0) {
    return Refuse("top_k", "must be at least 1, or 0 for every token, not ",
                  top_k);
  }
  const Sampling sampling = {
      .temperature = temperature < kMinTemperature ? 0 : temperature,
      .top_p = top_p,
      .top_k = top_k < info.vocab_size ? top_k : 0,
      .seed = asked.seed ? *asked.seed : RandomSeed(),
      .min_p = asked.min_p.value_or(defaults.min_p),
      .frequency_penalty = asked.frequency_penalty.value_or(0),
      .presence_penalty = asked.presence_penalty.value_or(0),
      .repetition_penalty =
          asked.repetition_penalty.value_or(defaults.repetition_penalty)};
  RETURN_IF_ERROR(CheckRange("min_p", sampling.min_p, 0, 1));
  RETURN_IF_ERROR(
      CheckRange("frequency_penalty", sampling.frequency_penalty, -2, 2));
  RETURN_IF_ERROR(
      CheckRange("presence_penalty", sampling.presence_penalty, -2, 2));
  RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty,
                             0.01F, 100));
  return sampling;
}

absl::Status CheckLogitBias(const std::map<int32_t, float>& biases,
                            const ModelInfo& info) {
  RETURN_IF_ERROR(CheckCount("logit_bias", biases.size(), kMaxLogitBiases));
  for (const auto& [token, bias] : biases) {
    if (token < 0 || token >= info.vocab_size) {
      return Refuse("logit_bias", "id ", token,
                    " is outside the vocabulary, 0 to ", info.vocab_size - 1);
    }
    RETURN_IF_ERROR(CheckRange("logit_bias", bias, -kMaxBias, kMaxBias));
  }
  return absl::OkStatus();
}

absl::Status CheckStops(const ClientRequest& asked, const Engine& engine) {
  RETURN_IF_ERROR(CheckCount("stop_token_ids", asked.stop_token_ids.size(),
                             kMaxStopTokenIds));
  RETURN_IF_ERROR(
      CheckIds("stop_token_ids", asked.stop_token_ids, engine.info()));
  if (asked.stop.empty()) return absl::OkStatus();

  RETURN_IF_ERROR(CheckCount("stop", asked.stop.size(), kMaxStopStrings));
  for (const std::string& stop : asked.stop) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return Refuse("stop", "each string must have 1 to ", kMaxStopStringBytes,
                    " bytes, not ", stop.size());
    }
  }
  return TokenizerFor("stop", engine).status();
}

absl::Status CheckLogprobs(std::string_view field,
                           std::optional<int> logprobs) {
  if (!logprobs || (*logprobs >= 0 && *logprobs <= kMaxTopTokens)) {
    return absl::OkStatus();
  }
  return Refuse(field, "must be from 0 to ", kMaxTopTokens, ", not ",
                *logprobs);
}

absl::Status CheckCacheSalt(std::string_view salt) {
  if (salt.size() <= kMaxCacheSaltBytes) return absl::OkStatus();
  return Refuse("cache_salt", "has ", salt.size(), " bytes, and the limit is ",
                kMaxCacheSaltBytes);
}

// What is wrong with `message`, or null.
const char* FaultOf(const ChatMessage& message) {
  const std::string& role = message.role;
  if (role != "system" && role != "developer" && role != "user" &&
      role != "assistant" && role != "tool") {
    return "role: must be system, developer, user, assistant or tool";
  }
  if ((role == "tool") == message.tool_call_id.empty()) {
    return "tool_call_id: must be set for the role tool, and for no other";
  }
  if (role != "assistant" && !message.reasoning.empty()) {
    return "reasoning: is only for the role assistant";
  }
  if (role != "assistant" && !message.tool_calls.empty()) {
    return "tool_calls: is only for the role assistant";
  }
  for (const ToolCall& call : message.tool_calls) {
    if (call.name.empty()) return "tool_calls: each must name a function";
    if (call.name.size() > kMaxToolNameBytes) {
      return "tool_calls: a function's name is too long";
    }
  }
  return nullptr;
}

absl::Status CheckTools(std::span<const Tool> tools) {
  size_t bytes = 0;
  for (size_t i = 0; i < tools.size(); ++i) {
    const Tool& tool = tools[i];
    if (tool.name.empty() || tool.name.size() > kMaxToolNameBytes) {
      return Refuse(absl::StrCat("tools[", i, "].name"), "must have 1 to ",
                    kMaxToolNameBytes, " bytes");
    }
    bytes += tool.name.size() + tool.parameters.size() +
             (tool.description ? tool.description->size() : 0);
  }
  if (bytes <= kMaxToolBytes) return absl::OkStatus();
  return Refuse("tools", "have ", bytes, " bytes, and the limit is ",
                kMaxToolBytes);
}

absl::StatusOr<ChatPrompt> ResolveChat(Chat chat, const Engine& engine) {
  ASSIGN_OR_RETURN(const Tokenizer* tokenizer,
                   TokenizerFor("messages", engine));
  const std::optional<ChatFormat> format = engine.info().chat_format;
  if (!format) {
    return Refuse("messages",
                  "the checkpoint's chat template is missing or unknown; start "
                  "the server with --chat-format");
  }
  if (chat.messages.empty()) return Refuse("messages", "is empty");
  RETURN_IF_ERROR(CheckCount("messages", chat.messages.size(), kMaxMessages));
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (const char* fault = FaultOf(chat.messages[i])) {
      return absl::InvalidArgumentError(
          absl::StrCat("messages[", i, "].", fault));
    }
  }
  RETURN_IF_ERROR(CheckTools(chat.tools));
  return RenderChat(std::move(chat), *format, *tokenizer);
}

// Steers a model that may not call its tools into answering in words.
void BarToolCalls(const Tokenizer& tokenizer,
                  std::map<int32_t, float>& biases) {
  for (const std::string_view opening : {marker::kSection, marker::kCall}) {
    biases[*tokenizer.FindSpecial(opening)] = -kMaxBias;
  }
}

// Takes the prompt out of `asked`. For a chat, it also sets `reply`.
absl::StatusOr<std::vector<int32_t>> ResolvePrompt(
    ClientRequest& asked, const Engine& engine,
    std::optional<ReplyOptions>& reply) {
  std::string_view field = "prompt";
  std::vector<int32_t> ids;
  if (const auto* text = std::get_if<std::string>(&asked.prompt)) {
    ASSIGN_OR_RETURN(ids, TokenizePrompt(*text, engine));
  } else if (auto* given = std::get_if<std::vector<int32_t>>(&asked.prompt)) {
    field = "prompt_ids";
    ids = std::move(*given);
  } else if (auto* chat = std::get_if<Chat>(&asked.prompt)) {
    field = "messages";
    ASSIGN_OR_RETURN(ChatPrompt prompt, ResolveChat(std::move(*chat), engine));
    ids = std::move(prompt.tokens);
    reply = prompt.reply;
    if (reply->max_tool_calls == 0) {
      BarToolCalls(*engine.tokenizer(), asked.logit_bias);
    }
  } else {
    return Refuse(field, "is missing; set prompt, prompt_ids or chat");
  }

  const ModelInfo& info = engine.info();
  if (ids.empty()) return Refuse(field, "is empty");
  if (std::ssize(ids) >= info.max_model_len) {
    return Refuse(field, ids.size(),
                  " tokens leave no room for an answer in the ",
                  kContextLengthWords, " of ", info.max_model_len);
  }
  RETURN_IF_ERROR(CheckIds(field, ids, info));
  return ids;
}

absl::StatusOr<int> ResolveMaxTokens(std::optional<int> max_tokens,
                                     int prompt_tokens, const ModelInfo& info) {
  const int room = info.max_model_len - prompt_tokens;
  if (!max_tokens) return room;
  if (*max_tokens < 1) {
    return Refuse("max_tokens", "must be at least 1, not ", *max_tokens);
  }
  if (*max_tokens <= room) return *max_tokens;
  return Refuse("max_tokens", "must be at most ", room, " (the ",
                kContextLengthWords, " of ", info.max_model_len, " less ",
                prompt_tokens, " for the prompt), not ", *max_tokens);
}

}  // namespace

absl::StatusOr<Request> Validate(ClientRequest asked, const Engine& engine) {
  // The prompt comes late, because only it is costly to check.
  ASSIGN_OR_RETURN(const Sampling sampling,
                   ResolveSampling(asked, engine.info()));
  RETURN_IF_ERROR(CheckLogitBias(asked.logit_bias, engine.info()));
  RETURN_IF_ERROR(CheckStops(asked, engine));
  RETURN_IF_ERROR(CheckLogprobs("logprobs", asked.logprobs));
  RETURN_IF_ERROR(CheckLogprobs("prompt_logprobs", asked.prompt_logprobs));
  RETURN_IF_ERROR(CheckCacheSalt(asked.cache_salt));
  ASSIGN_OR_RETURN(const ConstraintSources sources,
                   ConstraintSources::Of(asked, asked.prompt, engine));
  std::optional<ReplyOptions> reply;
  ASSIGN_OR_RETURN(std::vector<int32_t> prompt,
                   ResolvePrompt(asked, engine, reply));
  ASSIGN_OR_RETURN(
      const int max_tokens,
      ResolveMaxTokens(asked.max_tokens, static_cast<int>(prompt.size()),
                       engine.info()));
  if (asked.min_tokens < 0 || asked.min_tokens > max_tokens) {
    return Refuse("min_tokens", "must be from 0 to max_tokens, which is ",
                  max_tokens, ", not ", asked.min_tokens);
  }

  if (engine.load().waiting_requests >= kMaxWaitingRequests) {
    return absl::ResourceExhaustedError(absl::StrCat(
        kMaxWaitingRequests, " requests are waiting already; try again later"));
  }
  Request request = {.prompt = std::move(prompt),
                     .sampling = sampling,
                     .logit_bias = std::move(asked.logit_bias),
                     .max_tokens = max_tokens,
                     .min_tokens = asked.min_tokens,
                     .stop = std::move(asked.stop),
                     .stop_token_ids = std::move(asked.stop_token_ids),
                     .ignore_eos = asked.ignore_eos,
                     .logprobs = asked.logprobs,
                     .prompt_logprobs = asked.prompt_logprobs,
                     .disable_speculation = asked.disable_speculation,
                     .cache_salt = std::move(asked.cache_salt),
                     .reply = reply};
  RETURN_IF_ERROR(CheckPromptLogprobs({&request, 1}));
  ASSIGN_OR_RETURN(request.constraint, sources.Compile(reply, engine));
  return request;
}

absl::Status CheckPromptLogprobs(std::span<const Request> requests) {
  size_t count = 0;
  for (const Request& request : requests) {
    if (!request.prompt_logprobs) continue;
    count += request.prompt.size() * (1 + *request.prompt_logprobs);
  }
  if (count <= kMaxPromptLogprobs) return absl::OkStatus();
  return Refuse("prompt_logprobs", "asks for ", count,
                " log-probabilities of prompt tokens, and the limit is ",
                kMaxPromptLogprobs);
}

absl::StatusOr<std::vector<int32_t>> TokenizePrompt(std::string_view prompt,
                                                    const Engine& engine) {
  ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerFor("prompt", engine));
  absl::StatusOr<std::vector<int32_t>> ids =
      tokenizer->Encode(prompt, Markers::kParse);
  if (!ids.ok()) return Refuse("prompt", ids.status().message());
  if (const auto begin = tokenizer->begin_token()) {
    ids->insert(ids->begin(), *begin);
  }
  return ids;
}

absl::StatusOr<std::vector<int32_t>> TokenizeChat(Chat chat,
                                                  const Engine& engine) {
  ASSIGN_OR_RETURN(ChatPrompt prompt, ResolveChat(std::move(chat), engine));
  return std::move(prompt.tokens);
}

absl::StatusOr<std::string> DetokenizeIds(std::span<const int32_t> token_ids,
                                          const Engine& engine) {
  ASSIGN_OR_RETURN(const Tokenizer* tokenizer,
                   TokenizerFor("token_ids", engine));
  RETURN_IF_ERROR(CheckCount("token_ids", token_ids.size(), kMaxDetokenizeIds));
  RETURN_IF_ERROR(CheckIds("token_ids", token_ids, engine.info()));
  return tokenizer->Decode(token_ids);
}

}  // namespace kdtree
