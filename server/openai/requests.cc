#include "server/openai/requests.h"

#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "base/status.h"
#include "nlohmann/json.hpp"
#include "server/limits.h"
#include "server/openai/fields.h"

namespace kdtree {
namespace {

using Json = nlohmann::json;

constexpr int kDefaultTextCompletionTokens = 16;  // As OpenAI and vLLM have it.
constexpr char kImageNote[] = "[image omitted: this server reads only text]";

// Parses `body`, checks its model, and refuses what `read` leaves unread.
absl::Status ReadBody(std::string_view body, const std::string& model_name,
                      const std::function<void(Fields&)>& read) {
  KeyOrder order;
  ASSIGN_OR_RETURN(const Json json,
                   ParseJsonObject(body, "body", kMaxJsonValues, &order));
  absl::Status status;
  Fields fields(json, order, status);
  if (const auto model = fields.String("model"); model && model != model_name) {
    return absl::NotFoundError(absl::StrCat("model: the server has ",
                                            Excerpt(model_name), ", not ",
                                            Excerpt(*model)));
  }
  fields.Bool("add_special_tokens");  // Kimi's tokenizer adds none either way.
  read(fields);
  fields.RefuseUnread();
  return status;
}

std::string ReadContent(Fields& message, bool replace_images) {
  if (!message.Any("content").is_array()) {
    return message.String("content").value_or("");
  }
  std::string content;
  message.ForEachObject("content", [&](Fields& part) {
    const std::string type = part.String("type").value_or("");
    if (type == "text") {
      const std::optional<std::string> text = part.String("text");
      if (!text) part.Refuse("text", "is missing");
      content += text.value_or("");
    } else if (type != "image_url" && type != "image") {
      part.Refuse("type", "only \"text\" is supported, not " + Excerpt(type));
    } else if (replace_images) {
      content += kImageNote;
    } else {
      part.Refuse("type",
                  "images are not supported; start the server with "
                  "--replace-images to put a note in place of each");
    }
  });
  return content;
}

// Clients send back all that any server put in a message. A key that the
// template would not read is dropped, unless it asks for something.
ChatMessage ReadMessage(Fields& fields, bool replace_images) {
  ChatMessage message = {
      .role = fields.String("role").value_or(""),
      .name = fields.String("name").value_or(""),
      .content = ReadContent(fields, replace_images),
      .reasoning = fields.String("reasoning").value_or(""),
      .tool_call_id = fields.String("tool_call_id").value_or("")};
  if (message.reasoning.empty()) {
    message.reasoning = fields.String("reasoning_content").value_or("");
  }
  fields.ForEachObject("tool_calls", [&](Fields& call) {
    call.RequireNeutral("type", "function");
    Fields function = call.Object("function");
    const Json& arguments = function.Any("arguments");
    message.tool_calls.push_back(
        {.id = call.String("id").value_or(""),
         .name = function.String("name").value_or(""),
         .arguments = arguments.is_object()
                          ? arguments.dump()
                          : function.String("arguments").value_or("{}")});
  });
  fields.RequireNeutral("audio", nullptr);
  fields.RequireNeutral("function_call", nullptr);
  fields.RequireNeutral("partial", false);
  return message;
}

Tool ReadTool(Fields& fields) {
  fields.RequireNeutral("type", "function");
  Fields function = fields.Object("function");
  return {.name = function.String("name").value_or(""),
          .description = function.String("description"),
          .parameters = function.Text("parameters").value_or(""),
          .strict = function.Bool("strict")};
}

void ReadToolChoice(Fields& fields, Chat& chat) {
  const Json& choice = fields.Any("tool_choice");
  if (choice.is_null() || choice == "auto") return;
  chat.tool_choice =
      choice == "none" ? ToolChoice::kNone : ToolChoice::kRequired;
  if (choice == "none" || choice == "required") return;
  if (choice.is_object()) {
    Fields named = fields.Object("tool_choice");
    named.RequireNeutral("type", "function");
    chat.named_tool = named.Object("function").String("name");
    named.RefuseUnread();
  }
  if (!chat.named_tool) {
    fields.Refuse(
        "tool_choice",
        "must be \"auto\", \"none\", \"required\" or name a function");
  }
}

// Returns the schema that the answer must fit. It is enforced whatever `strict`
// says.
std::optional<std::string> ReadResponseFormat(Fields& fields) {
  Fields format = fields.Object("response_format");
  if (format.Keys().empty()) return std::nullopt;
  std::optional<std::string> schema;
  if (const auto type = format.String("type"); type == "json_object") {
    schema = kAnyJsonObject;
  } else if (type == "json_schema") {
    Fields described = format.Object("json_schema");
    schema = described.Text("schema");
    if (!schema) described.Refuse("schema", "is missing");
    described.Ignore({"description", "name", "strict"});
    described.RefuseUnread();
  } else if (type != "text") {
    format.Refuse("type",
                  "must be \"text\", \"json_object\" or \"json_schema\"");
  }
  format.RefuseUnread();
  return schema;
}

// vLLM, Moonshot and OpenAI each have their own spelling of the switch.
void ReadThinking(Fields& fields, Chat& chat) {
  const auto set = [&](std::optional<bool> thinking) {
    if (!thinking) return;
    if (chat.thinking == !*thinking) {
      fields.Refuse("thinking", "is switched both on and off");
    }
    chat.thinking = thinking;
  };
  Fields switches = fields.Object("chat_template_kwargs");
  set(switches.Bool("thinking"));
  set(switches.Bool("enable_thinking"));
  chat.preserve_thinking = switches.Bool("preserve_thinking").value_or(false);
  switches.RefuseUnread();

  Fields thinking = fields.Object("thinking");
  if (const auto type = thinking.String("type")) {
    if (type != "enabled" && type != "disabled") {
      thinking.Refuse("type", "must be \"enabled\" or \"disabled\"");
    }
    set(type == "enabled");
  }
  if (const auto keep = thinking.String("keep")) {
    if (keep != "all") thinking.Refuse("keep", "must be \"all\" or null");
    chat.preserve_thinking = true;
  }
  thinking.RefuseUnread();

  const auto effort = fields.String("reasoning_effort").value_or("medium");
  if (effort == "none") {
    set(false);
  } else if (effort != "medium" && effort != "high" && effort != "xhigh" &&
             effort != "max") {
    fields.Refuse("reasoning_effort",
                  "Kimi reasons in full or not at all, so this must be "
                  "\"none\", or \"medium\" or above");
  }
}

Chat ReadChat(Fields& fields, bool replace_images) {
  Chat chat = {
      .add_generation_prompt =
          fields.Bool("add_generation_prompt").value_or(true),
      .parallel_tool_calls = fields.Bool("parallel_tool_calls").value_or(true)};
  fields.ForEachObject("messages", [&](Fields& message) {
    chat.messages.push_back(ReadMessage(message, replace_images));
  });
  fields.ForEachObject(
      "tools", [&](Fields& tool) { chat.tools.push_back(ReadTool(tool)); });
  ReadToolChoice(fields, chat);
  fields.RequireNeutral("continue_final_message", false);
  ReadThinking(fields, chat);
  return chat;
}

// A string, a list of ids, or a list of either.
std::vector<Prompt> ReadPrompts(Fields& fields) {
  const auto read = [&](const Json& prompt) -> Prompt {
    if (prompt.is_string()) return prompt.get<std::string>();
    if (prompt.is_array()) return fields.ToIntegers("prompt", prompt);
    fields.Refuse("prompt",
                  "must be text or token ids, not " + Excerpt(prompt));
    return {};
  };
  const Json& given = fields.Any("prompt");
  std::vector<Prompt> prompts;
  if (!given.is_array() || given.empty() || given[0].is_number()) {
    prompts.push_back(read(given));
  } else if (given.size() > kMaxChoices) {
    fields.Refuse("prompt",
                  absl::StrCat("has ", given.size(),
                               " prompts, and the limit is ", kMaxChoices));
  } else {
    for (const Json& prompt : given) prompts.push_back(read(prompt));
  }
  return prompts;
}

std::optional<uint64_t> ReadSeed(Fields& fields) {
  const Json& seed = fields.Any("seed");
  if (seed.is_number_integer()) return seed.get<uint64_t>();
  if (!seed.is_null()) fields.Refuse("seed", "must be a 64-bit integer");
  return std::nullopt;
}

std::map<int32_t, float> ReadLogitBias(Fields biases) {
  std::map<int32_t, float> by_token;
  for (const std::string_view key : biases.Keys()) {
    int32_t token = 0;
    if (!absl::SimpleAtoi({key.data(), key.size()}, &token)) {
      biases.Refuse(key, "is not a token id");
      break;
    }
    by_token[token] = biases.Number(key).value_or(0);
  }
  return by_token;
}

std::vector<std::string> ReadStop(Fields& fields) {
  std::vector<std::string> stop;
  // A lone string iterates as a list of one.
  const Json& given = fields.Any("stop");
  for (const Json& text : given) {
    if (!text.is_string() || given.is_object()) {
      fields.Refuse("stop", "must be a string or a list of strings");
      break;
    }
    stop.push_back(text);
  }
  return stop;
}

ClientRequest ReadSettings(Fields& fields) {
  ClientRequest asked;
  asked.temperature = fields.Number("temperature");
  asked.top_p = fields.Number("top_p");
  asked.top_k = fields.Integer("top_k");
  if (asked.top_k == -1) asked.top_k = 0;  // vLLM's word for every token.
  asked.seed = ReadSeed(fields);
  asked.min_p = fields.Number("min_p");
  asked.frequency_penalty = fields.Number("frequency_penalty");
  asked.presence_penalty = fields.Number("presence_penalty");
  asked.repetition_penalty = fields.Number("repetition_penalty");
  asked.logit_bias = ReadLogitBias(fields.Object("logit_bias"));
  asked.max_tokens = fields.Integer("max_tokens");
  asked.min_tokens = fields.Integer("min_tokens").value_or(0);
  asked.stop = ReadStop(fields);
  asked.stop_token_ids = fields.Integers("stop_token_ids");
  asked.ignore_eos = fields.Bool("ignore_eos").value_or(false);
  asked.cache_salt = fields.String("cache_salt").value_or("");
  asked.disable_speculation =
      fields.Bool("disable_speculation").value_or(false);
  return asked;
}

void ReadChatFields(Fields& fields, bool replace_images, Completion& out) {
  out.prompts.emplace_back(ReadChat(fields, replace_images));
  const std::optional<int> alternatives = fields.Integer("top_logprobs");
  if (fields.Bool("logprobs").value_or(false)) {
    out.settings.logprobs = alternatives.value_or(0);
  } else if (alternatives.value_or(0) != 0) {
    fields.Refuse("top_logprobs", "needs logprobs to be true");
  }
  out.renamed.emplace_back("logprobs", "top_logprobs");
  fields.RequireNeutral("echo", false);
  fields.RequireNeutral("modalities", Json::array({"text"}));
  fields.RequireNeutral("skip_special_tokens", true);
  fields.RequireNeutral("verbosity", "medium");
  fields.Ignore({"prediction"});
}

void ReadTextFields(Fields& fields, Completion& out) {
  out.prompts = ReadPrompts(fields);
  out.renamed.emplace_back("prompt_ids", "prompt");
  out.settings.logprobs = fields.Integer("logprobs");
  out.settings.max_tokens =
      out.settings.max_tokens.value_or(kDefaultTextCompletionTokens);
  out.echo = fields.Bool("echo").value_or(false);
  if (out.echo) out.settings.prompt_logprobs = out.settings.logprobs;
  out.renamed.emplace_back("prompt_logprobs", "logprobs");
  fields.RequireNeutral("best_of", out.n);
  fields.RequireNeutral("skip_special_tokens", false);
  fields.RequireNeutral("suffix", "");
}

void ReadSharedFields(Fields& fields, Completion& out) {
  out.settings = ReadSettings(fields);
  if (const auto limit = fields.Integer("max_completion_tokens")) {
    out.settings.max_tokens = limit;
    out.renamed.emplace_back("max_tokens", "max_completion_tokens");
  }
  out.n = fields.Integer("n").value_or(1);
  out.stream = fields.Bool("stream").value_or(false);

  Fields streaming = fields.Object("stream_options");
  out.include_usage = streaming.Bool("include_usage").value_or(false);
  out.continuous_usage =
      streaming.Bool("continuous_usage_stats").value_or(false);
  streaming.Ignore({"include_obfuscation"});
  streaming.RefuseUnread();

  out.settings.json_schema = ReadResponseFormat(fields);
  fields.RequireNeutral("include_stop_str_in_output", false);
  fields.RequireNeutral("priority", 0);
  fields.RequireNeutral("return_token_ids", false);
  fields.Ignore({"metadata", "prompt_cache_key", "prompt_cache_options",
                 "prompt_cache_retention", "request_id", "safety_identifier",
                 "service_tier", "store", "user"});
}

}  // namespace

absl::StatusOr<Completion> RequestReader::ReadCompletion(
    std::string_view body, Completion::Kind kind) const {
  Completion out = {.kind = kind};
  RETURN_IF_ERROR(ReadBody(body, model_name, [&](Fields& fields) {
    ReadSharedFields(fields, out);
    if (kind == Completion::Kind::kChat) {
      ReadChatFields(fields, replace_images, out);
    } else {
      ReadTextFields(fields, out);
    }
    if (out.n < 1 || out.n * out.prompts.size() > kMaxChoices) {
      fields.Refuse("n", absl::StrCat("must be at least 1, and make at most ",
                                      kMaxChoices, " choices in all"));
    }
  }));
  return out;
}

absl::StatusOr<Prompt> RequestReader::ReadTokenize(
    std::string_view body) const {
  Prompt prompt;
  RETURN_IF_ERROR(ReadBody(body, model_name, [&](Fields& fields) {
    if (auto text = fields.String("prompt")) {
      prompt = *std::move(text);
    } else {
      prompt = ReadChat(fields, replace_images);
    }
  }));
  return prompt;
}

absl::StatusOr<std::vector<int32_t>> RequestReader::ReadDetokenize(
    std::string_view body) const {
  std::vector<int32_t> tokens;
  RETURN_IF_ERROR(ReadBody(body, model_name, [&](Fields& fields) {
    tokens = fields.ToIntegers("tokens", fields.Any("tokens"));
  }));
  return tokens;
}

}  // namespace kdtree
