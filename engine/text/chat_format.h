// Which of Kimi's chat templates a checkpoint has.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace kdtree {

// In order of release: each keeps most of what the one before it does.
enum class ChatFormat { kK2Instruct, kK2Thinking, kK25, kK26, kK27Code };

// By the names that --chat-format takes.
std::map<std::string, ChatFormat> ChatFormatsByName();

std::string ChatFormatName(ChatFormat format);

// The format that the folder's tokenizer_config.json names as "chat_format", or
// else the one whose template the folder holds. Empty if the template is
// missing or unknown.
absl::StatusOr<std::optional<ChatFormat>> DetectChatFormat(
    const std::filesystem::path& dir);

}  // namespace kdtree
