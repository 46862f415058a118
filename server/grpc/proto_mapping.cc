#include "server/grpc/proto_mapping.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "server/speculation_name.h"

namespace kdtree {
namespace {

using google::protobuf::FieldDescriptor;

template <typename T>
std::optional<T> IfSet(bool set, T value) {
  return set ? std::optional(value) : std::nullopt;
}

template <typename Message>
void SetScore(const ScoredToken& scored, Message& message) {
  message.set_token_id(scored.token);
  message.set_logprob(scored.logprob);
}

void SetLogprobs(const TokenLogprobs& place, v1::TokenLogprobs& message) {
  SetScore(place.chosen, message);
  for (const ScoredToken& top : place.top) SetScore(top, *message.add_top());
}

std::optional<std::string> SchemaOf(const v1::ResponseFormat& format) {
  if (format.json_object()) return kAnyJsonObject;
  return IfSet(format.has_json_schema(), format.json_schema());
}

v1::FinishReason ToProto(FinishReason reason) {
  switch (reason) {
    case FinishReason::kStop:
      return v1::FINISH_REASON_STOP;
    case FinishReason::kLength:
      return v1::FINISH_REASON_LENGTH;
    case FinishReason::kToolCalls:
      return v1::FINISH_REASON_TOOL_CALLS;
  }
  return v1::FINISH_REASON_UNSPECIFIED;
}

void SetFinish(const Finish& finish, v1::GenerateResponse& message) {
  message.set_finish_reason(ToProto(finish.reason));
  v1::Usage& usage = *message.mutable_usage();
  usage.set_prompt_tokens(finish.usage.prompt_tokens);
  usage.set_completion_tokens(finish.usage.completion_tokens);
  usage.set_cached_tokens(finish.usage.cached_tokens);
  usage.set_target_forwards(finish.usage.target_forwards);
}

}  // namespace

absl::Status RefuseUnknownFields(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message);
      !unknown.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        message.GetTypeName(), ": field number ", unknown.field(0).number(),
        " is unknown to this server, or has the wrong type"));
  }
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
    if (!field->is_repeated()) {
      RETURN_IF_ERROR(
          RefuseUnknownFields(reflection.GetMessage(message, field)));
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      RETURN_IF_ERROR(RefuseUnknownFields(
          reflection.GetRepeatedMessage(message, field, i)));
    }
  }
  return absl::OkStatus();
}

Chat FromProto(const v1::Chat& message) {
  Chat chat = {.thinking = IfSet(message.has_thinking(), message.thinking()),
               .preserve_thinking = message.preserve_thinking(),
               .parallel_tool_calls = !message.has_parallel_tool_calls() ||
                                      message.parallel_tool_calls()};
  for (const v1::ChatMessage& turn : message.messages()) {
    chat.messages.push_back({.role = turn.role(),
                             .name = turn.name(),
                             .content = turn.content(),
                             .reasoning = turn.reasoning(),
                             .tool_call_id = turn.tool_call_id()});
    for (const v1::ToolCall& call : turn.tool_calls()) {
      chat.messages.back().tool_calls.push_back(
          {call.id(), call.name(), call.arguments()});
    }
  }
  for (const v1::Tool& tool : message.tools()) {
    chat.tools.push_back(
        {.name = tool.name(),
         .description = IfSet(tool.has_description(), tool.description()),
         .parameters = tool.parameters(),
         .strict = IfSet(tool.has_strict(), tool.strict())});
  }
  chat.named_tool = IfSet(message.has_call_tool(), message.call_tool());
  if (message.call_tools() || chat.named_tool) {
    chat.tool_choice = ToolChoice::kRequired;
  } else if (message.has_call_tools()) {
    chat.tool_choice = ToolChoice::kNone;
  }
  return chat;
}

ClientRequest FromProto(v1::GenerateRequest message) {
  const v1::Sampling& sampling = message.sampling();
  ClientRequest asked = {
      .temperature = IfSet(sampling.has_temperature(), sampling.temperature()),
      .top_p = IfSet(sampling.has_top_p(), sampling.top_p()),
      .top_k = IfSet(sampling.has_top_k(), sampling.top_k()),
      .seed = IfSet(sampling.has_seed(), sampling.seed()),
      .min_p = IfSet(sampling.has_min_p(), sampling.min_p()),
      .frequency_penalty =
          IfSet(sampling.has_frequency_penalty(), sampling.frequency_penalty()),
      .presence_penalty =
          IfSet(sampling.has_presence_penalty(), sampling.presence_penalty()),
      .repetition_penalty = IfSet(sampling.has_repetition_penalty(),
                                  sampling.repetition_penalty()),
      .logit_bias = {sampling.logit_bias().begin(),
                     sampling.logit_bias().end()},
      .max_tokens = IfSet(message.has_max_tokens(), message.max_tokens()),
      .min_tokens = message.min_tokens(),
      .stop = {message.stop().begin(), message.stop().end()},
      .stop_token_ids = {message.stop_token_ids().begin(),
                         message.stop_token_ids().end()},
      .ignore_eos = message.ignore_eos(),
      .logprobs = IfSet(message.has_logprobs(), message.logprobs()),
      .prompt_logprobs =
          IfSet(message.has_prompt_logprobs(), message.prompt_logprobs()),
      .disable_speculation = message.disable_speculation(),
      .cache_salt = message.cache_salt(),
      .json_schema = SchemaOf(message.response_format())};
  if (message.has_prompt()) {
    asked.prompt = std::move(*message.mutable_prompt());
  } else if (message.has_prompt_ids()) {
    const auto& ids = message.prompt_ids().ids();
    asked.prompt = std::vector<int32_t>(ids.begin(), ids.end());
  } else if (message.has_chat()) {
    asked.prompt = FromProto(message.chat());
  }
  return asked;
}

v1::GenerateResponse ToProto(const Delta& delta) {
  v1::GenerateResponse message;
  message.set_text(delta.text);
  message.mutable_token_ids()->Add(delta.token_ids.begin(),
                                   delta.token_ids.end());
  for (const TokenLogprobs& place : delta.logprobs) {
    SetLogprobs(place, *message.add_logprobs());
  }
  for (const TokenLogprobs& place : delta.prompt_logprobs) {
    SetLogprobs(place, *message.add_prompt_logprobs());
  }
  message.set_reasoning(delta.reasoning);
  for (const ToolCallDelta& piece : delta.tool_calls) {
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_index(piece.index);
    call.set_id(piece.id);
    call.set_name(piece.name);
    call.set_arguments(piece.arguments);
  }
  message.mutable_pass_tokens()->Add(delta.pass_tokens.begin(),
                                     delta.pass_tokens.end());
  if (delta.finish) SetFinish(*delta.finish, message);
  return message;
}

v1::GetModelInfoResponse DescribeModel(const std::string& name,
                                       const Engine& engine) {
  const ModelInfo& info = engine.info();
  v1::GetModelInfoResponse message;
  message.set_name(name);
  message.set_version(KDTREE_VERSION);
  message.set_device(info.device);
  message.set_ranks(info.ranks);
  message.set_speculation(SpeculationName(info.speculation));
  message.set_vocab_size(info.vocab_size);
  message.set_max_model_len(info.max_model_len);
  message.set_max_num_seqs(info.max_num_seqs);
  message.set_kv_cache_tokens(info.kv_cache_tokens);
  message.set_has_tokenizer(engine.tokenizer() != nullptr);
  if (info.chat_format) {
    message.set_chat_format(ChatFormatName(*info.chat_format));
  }
  v1::Sampling& sampling = *message.mutable_default_sampling();
  sampling.set_temperature(info.default_sampling.temperature);
  sampling.set_top_p(info.default_sampling.top_p);
  sampling.set_top_k(info.default_sampling.top_k);
  sampling.set_min_p(info.default_sampling.min_p);
  sampling.set_repetition_penalty(info.default_sampling.repetition_penalty);
  return message;
}

}  // namespace kdtree
