// A conversation, as either API hands it over.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace kdtree {

struct Tool {
  std::string name;
  std::optional<std::string> description;
  std::string parameters;  // A JSON Schema as JSON text, or empty for none.
  std::optional<bool> strict;
};

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON text, which the prompt repeats unchanged.
};

struct ChatMessage {
  std::string role;  // system, developer, user, assistant or tool.
  std::string name;  // If not empty, it labels the turn in place of the role.
  std::string content;
  std::string reasoning;             // Of an assistant.
  std::vector<ToolCall> tool_calls;  // Of an assistant.
  std::string tool_call_id;          // The call that a tool's message answers.
};

enum class ToolChoice { kAuto, kNone, kRequired };

struct Chat {
  std::vector<ChatMessage> messages;
  std::vector<Tool> tools;
  std::optional<bool> thinking;  // Default: think if the model can.
  bool preserve_thinking = false;
  bool add_generation_prompt = true;
  bool parallel_tool_calls = true;
  ToolChoice tool_choice = ToolChoice::kAuto;
  std::optional<std::string> named_tool;  // With kRequired: one call, of this.
};

}  // namespace kdtree
