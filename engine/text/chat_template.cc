#include "engine/text/chat_template.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "engine/text/chat_markers.h"
#include "engine/text/tool_declaration.h"

namespace kdtree {
namespace {

using enum ChatFormat;

constexpr char kDefaultSystemPrompt[] =
    "You are Kimi, an AI assistant created by Moonshot AI.";

// Encodes all the text between two markers as one ordinary string.
class PromptWriter {
 public:
  explicit PromptWriter(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  PromptWriter& Text(std::string_view text) {
    text_ += text;
    return *this;
  }

  PromptWriter& Marker(std::string_view spelling) {
    EncodeText();
    if (const auto token = tokenizer_.FindSpecial(spelling)) {
      tokens_.push_back(*token);
    } else {
      status_.Update(absl::FailedPreconditionError(
          "the tokenizer has no token " + std::string(spelling)));
    }
    return *this;
  }

  PromptWriter& OpenTurn(std::string_view role, std::string_view label) {
    return Marker(role == "user"        ? marker::kUser
                  : role == "assistant" ? marker::kAssistant
                                        : marker::kSystem)
        .Text(label)
        .Marker(marker::kMiddle);
  }

  absl::StatusOr<std::vector<int32_t>> Finish() && {
    EncodeText();
    RETURN_IF_ERROR(status_);
    return std::move(tokens_);
  }

 private:
  void EncodeText() {
    if (text_.empty()) return;
    if (const auto ids = tokenizer_.Encode(text_, Markers::kAsText); ids.ok()) {
      tokens_.insert(tokens_.end(), ids->begin(), ids->end());
    } else {
      status_.Update(absl::InvalidArgumentError(
          absl::StrCat("messages: ", ids.status().message())));
    }
    text_.clear();
  }

  const Tokenizer& tokenizer_;
  std::vector<int32_t> tokens_;
  std::string text_;
  absl::Status status_;
};

absl::StatusOr<bool> ChooseThinking(const Chat& chat, ChatFormat format) {
  const bool usual = format != kK2Instruct;
  const bool thinking = chat.thinking.value_or(usual);
  if (thinking == usual || format == kK25 || format == kK26) return thinking;
  return absl::InvalidArgumentError(absl::StrCat(
      "thinking: ", ChatFormatName(format), " has no such switch; it ",
      usual ? "always" : "never", " thinks"));
}

// Returns the number that the conversation's next call should have.
int RewriteCallIds(std::vector<ChatMessage>& messages) {
  absl::flat_hash_map<std::string, std::string> rewritten;
  int next_number = 0;
  for (ChatMessage& message : messages) {
    for (ToolCall& call : message.tool_calls) {
      CallId id = {call.name, CallId::Parse(call.id).number};
      if (!id.number || id.ToString() != call.id) id.number = next_number;
      next_number = std::max(next_number, *id.number + 1);
      call.id = rewritten[call.id] = id.ToString();
    }
    if (const auto found = rewritten.find(message.tool_call_id);
        found != rewritten.end()) {
      message.tool_call_id = found->second;
    }
  }
  return next_number;
}

// The first message that keeps its reasoning. As a rule, that is the one after
// the last answer without tool calls.
size_t FirstWithReasoning(const Chat& chat, ChatFormat format, bool thinking) {
  if (format == kK27Code || (chat.preserve_thinking && format == kK26))
    return 0;
  if (!thinking) return chat.messages.size();
  const auto last_answer = std::find_if(
      chat.messages.rbegin(), chat.messages.rend(), [](const auto& message) {
        return message.role == "assistant" && message.tool_calls.empty();
      });
  return chat.messages.rend() - last_answer;
}

void WriteToolCalls(const std::vector<ToolCall>& calls, PromptWriter& out) {
  if (calls.empty()) return;
  out.Marker(marker::kSection);
  for (const ToolCall& call : calls) {
    out.Marker(marker::kCall).Text(call.id);
    out.Marker(marker::kArguments).Text(call.arguments);
    out.Marker(marker::kCallEnd);
  }
  out.Marker(marker::kSectionEnd);
}

void WriteMessage(const ChatMessage& message, ChatFormat format,
                  PromptWriter& out) {
  out.OpenTurn(message.role,
               message.name.empty() ? message.role : message.name);
  if (message.role == "assistant" && format != kK2Instruct) {
    out.Marker(marker::kThink).Text(message.reasoning);
    out.Marker(marker::kThinkEnd);
  } else if (message.role == "tool") {
    out.Text("## Return of ").Text(message.tool_call_id).Text("\n");
  }
  out.Text(message.content);
  WriteToolCalls(message.tool_calls, out);
  out.Marker(marker::kEnd);
}

}  // namespace

absl::StatusOr<ChatPrompt> RenderChat(Chat chat, ChatFormat format,
                                      const Tokenizer& tokenizer) {
  ASSIGN_OR_RETURN(const bool thinking, ChooseThinking(chat, format));
  ReplyOptions reply = {.first_call_number = RewriteCallIds(chat.messages)};
  if (!chat.parallel_tool_calls || chat.named_tool) reply.max_tool_calls = 1;
  if (chat.tool_choice == ToolChoice::kNone) reply.max_tool_calls = 0;
  const size_t first_with_reasoning =
      FirstWithReasoning(chat, format, thinking);
  for (size_t i = 0; ChatMessage & message : chat.messages) {
    if (i++ < first_with_reasoning) message.reasoning.clear();
    if (message.role == "developer") message.role = "system";
  }

  PromptWriter out(tokenizer);
  if (!chat.tools.empty()) {
    ASSIGN_OR_RETURN(
        const std::string tools,
        DeclareTools(chat.tools, format >= kK25 ? ToolSyntax::kTypeScript
                                                : ToolSyntax::kJson));
    out.OpenTurn("system", "tool_declare").Text(tools).Marker(marker::kEnd);
  }
  if (format < kK25 &&
      (chat.messages.empty() || chat.messages[0].role != "system")) {
    out.OpenTurn("system", "system").Text(kDefaultSystemPrompt);
    out.Marker(marker::kEnd).Text(format == kK2Instruct ? "\n" : "");
  }
  for (const ChatMessage& message : chat.messages) {
    WriteMessage(message, format, out);
  }
  if (chat.add_generation_prompt) {
    out.OpenTurn("assistant", "assistant");
    if (format >= kK25) {
      out.Marker(marker::kThink);
      if (!thinking) out.Marker(marker::kThinkEnd);
      reply.starts_in_reasoning = thinking;
    }
  }
  ASSIGN_OR_RETURN(std::vector<int32_t> tokens, std::move(out).Finish());
  return ChatPrompt{std::move(tokens), reply};
}

absl::Status CheckChatMarkers(ChatFormat format, const Tokenizer& tokenizer) {
  const Chat every_kind_of_turn = {
      .messages = {{.role = "user"},
                   {.role = "assistant", .tool_calls = {{.name = "f"}}},
                   {.role = "tool"}}};
  return RenderChat(every_kind_of_turn, format, tokenizer).status();
}

}  // namespace kdtree
