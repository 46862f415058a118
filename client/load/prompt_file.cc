#include "client/load/prompt_file.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/file.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "base/status.h"
#include "client/terminal.h"
#include "nlohmann/json.hpp"

namespace kdtree::load {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxEntryBytes = size_t{32} << 20;

// Who else speaks in ShareGPT and the data sets that follow it.
constexpr const char* kOtherSpeakers[] = {
    "gpt",    "chatgpt",       "bing",        "bard", "assistant",
    "system", "function_call", "observation", "tool"};

bool IsUtf8Text(const std::string& text) {
  const auto dump = [json = Json(text)](Json::error_handler_t bad_bytes) {
    return json.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false, bad_bytes);
  };
  return !absl::StrContains(text, '\0') &&
         dump(Json::error_handler_t::ignore) ==
             dump(Json::error_handler_t::replace);
}

// The length of the object that `text` starts with, or all of it if the object
// has no end. The parser judges what is inside.
size_t ObjectLength(absl::string_view text) {
  bool quoted = false;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (quoted && text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && text[i] == '{') {
      ++depth;
    } else if (!quoted && text[i] == '}' && --depth == 0) {
      return i + 1;
    }
  }
  return text.size();
}

absl::Status ReadMessages(const Json& messages, Conversation& conversation) {
  for (const Json& message : messages) {
    const Json& role = Member(message, "role");
    const Json& content = Member(message, "content");
    if (!role.is_string() || !content.is_string() || message.size() != 2) {
      return absl::InvalidArgumentError(
          "a message must have just \"role\" and \"content\", both text, not " +
          Excerpt(message));
    }
    *conversation.add_history() = Message(role, content);
  }
  // Data sets often end with the answer that the server is to write.
  auto& history = *conversation.mutable_history();
  while (!history.empty() && history.rbegin()->role() != "user") {
    history.RemoveLast();
  }
  if (history.empty()) {
    return absl::InvalidArgumentError("no message has the role \"user\"");
  }
  conversation.add_turns(history.rbegin()->content());
  history.RemoveLast();
  return absl::OkStatus();
}

absl::Status ReadTools(const Json& tools, Conversation& conversation) {
  for (const Json& entry : tools) {
    const Json& function = Member(entry, "function");
    const Json& name = Member(function, "name");
    const Json& description = Member(function, "description");
    const Json& parameters = Member(function, "parameters");
    const Json& strict = Member(function, "strict");
    if (!name.is_string() ||
        !(description.is_null() || description.is_string()) ||
        !(parameters.is_null() || parameters.is_object()) ||
        !(strict.is_null() || strict.is_boolean())) {
      return absl::InvalidArgumentError(
          "a tool must be a function in OpenAI's form, not " + Excerpt(entry));
    }
    v1::Tool& tool = *conversation.add_tools();
    tool.set_name(name.get<std::string>());
    if (!description.is_null()) {
      tool.set_description(description.get<std::string>());
    }
    if (!parameters.is_null()) tool.set_parameters(parameters.dump());
    if (!strict.is_null()) tool.set_strict(strict.get<bool>());
  }
  return absl::OkStatus();
}

// Takes the human's side, which some of ShareGPT's entries lack.
absl::Status ReadShareGpt(const Json& messages, int turns,
                          Conversation& conversation) {
  for (const Json& message : messages) {
    const Json& from = Member(message, "from");
    const Json& value = Member(message, "value");
    if (!from.is_string() || !value.is_string()) {
      return absl::InvalidArgumentError(
          "a turn must have \"from\" and \"value\", both text, not " +
          Excerpt(message));
    }
    if (from == "system" && conversation.turns().empty()) {
      *conversation.add_history() = Message("system", value);
    } else if (from == "human" || from == "user") {
      if (conversation.turns_size() == turns) break;
      conversation.add_turns(value.get<std::string>());
    } else if (std::ranges::count(kOtherSpeakers, from.get<std::string>()) ==
               0) {
      return absl::InvalidArgumentError(
          "\"from\" must be \"human\", \"gpt\" or \"system\", not " +
          Excerpt(from));
    }
  }
  return absl::OkStatus();
}

class Reader {
 public:
  Reader(const WorkloadOptions& options, std::string_view text, int count)
      : options_(options),
        count_(count),
        text_(text.data(), text.size()),
        rest_(text_) {}

  absl::Status ReadLines() {
    while (WantsMore() && !rest_.empty()) {
      absl::ConsumePrefix(&rest_, kByteOrderMark);
      const absl::string_view start = Window();
      ASSIGN_OR_RETURN(const std::string line,
                       Entry(start.substr(0, start.find_first_of("\r\n"))));
      if (!absl::StripAsciiWhitespace(line).empty()) {
        Conversation conversation = NewConversation();
        conversation.add_turns(line);
        RETURN_IF_ERROR(Keep(std::move(conversation), /*has_turns=*/false));
      }
      rest_.remove_prefix(std::min(line.size() + 1, rest_.size()));
    }
    return absl::OkStatus();
  }

  absl::Status ReadObjects() {
    const bool array = Consume("[");
    while (WantsMore() && !(array && Consume("]")) && !AtEnd(array)) {
      RETURN_IF_ERROR(ReadObject());
      if (array) Consume(",");
    }
    if (!WantsMore() || AtEnd(false)) return absl::OkStatus();
    return Invalid("there is more after the array");
  }

  Workload& workload() { return workload_; }

  // Names the line that is being read.
  absl::Status Invalid(absl::string_view why) const {
    const auto line = 1 + std::count(text_.data(), rest_.data(), '\n');
    return absl::InvalidArgumentError(absl::StrCat("line ", line, ": ", why));
  }

 private:
  bool WantsMore() const { return workload_.conversations_size() < count_; }

  absl::string_view Window() const {
    return rest_.substr(0, kMaxEntryBytes + 1);
  }

  // Files that were joined have a byte-order mark at each seam.
  void SkipSpace() {
    do {
      rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    } while (absl::ConsumePrefix(&rest_, kByteOrderMark));
  }

  bool Consume(const char* mark) {
    SkipSpace();
    return absl::ConsumePrefix(&rest_, mark);
  }

  // An array ends with its bracket, not with the file.
  bool AtEnd(bool in_array) {
    SkipSpace();
    return rest_.empty() && !in_array;
  }

  absl::StatusOr<std::string> Entry(absl::string_view text) const {
    if (text.size() > kMaxEntryBytes) {
      return Invalid(absl::StrCat("an entry is over the limit of ",
                                  kMaxEntryBytes, " bytes"));
    }
    std::string entry(text);
    if (IsUtf8Text(entry)) return entry;
    return Invalid("this is not UTF-8 text; save the file as UTF-8");
  }

  Conversation NewConversation() const {
    Conversation conversation;
    conversation.set_chat(options_.chat);
    conversation.set_max_tokens(options_.max_tokens);
    return conversation;
  }

  absl::Status Keep(Conversation conversation, bool has_turns) {
    if (options_.turns > 1 && !has_turns) {
      return Invalid("--turns needs ShareGPT's format, or synthetic prompts");
    }
    if (!conversation.turns().empty()) {
      *workload_.add_conversations() = std::move(conversation);
    }
    return absl::OkStatus();
  }

  absl::Status ReadObject() {
    if (rest_.empty()) return Invalid("the file ends inside its array");
    ASSIGN_OR_RETURN(const std::string text,
                     Entry(Window().substr(0, ObjectLength(Window()))));
    if (!text.starts_with('{')) return Invalid("expected a JSON object");
    const absl::StatusOr<Json> object = ParseJsonObject(text, "the entry");
    if (!object.ok()) return Invalid(object.status().message());
    Conversation conversation = NewConversation();
    const absl::Status read = ReadFields(*object, conversation);
    if (!read.ok()) return Invalid(read.message());
    RETURN_IF_ERROR(
        Keep(std::move(conversation), object->contains("conversations")));
    rest_.remove_prefix(text.size());
    return absl::OkStatus();
  }

  absl::Status ReadFields(const Json& object,
                          Conversation& conversation) const {
    if (const Json& limit = Member(object, "max_tokens"); !limit.is_null()) {
      if (!limit.is_number_unsigned() || limit < 1 ||
          limit > std::numeric_limits<int>::max()) {
        return absl::InvalidArgumentError(
            "\"max_tokens\" must be a whole number from 1, not " +
            Excerpt(limit));
      }
      conversation.set_max_tokens(limit);
    }
    if (const Json& messages = Member(object, "messages");
        messages.is_array()) {
      conversation.set_chat(true);
      RETURN_IF_ERROR(ReadTools(Member(object, "tools"), conversation));
      return ReadMessages(messages, conversation);
    }
    if (const Json& turns = Member(object, "conversations"); turns.is_array()) {
      conversation.set_chat(true);
      return ReadShareGpt(turns, options_.turns, conversation);
    }
    if (const Json& prompt = Member(object, "prompt"); prompt.is_string()) {
      if (prompt.get_ref<const std::string&>().empty()) {
        return absl::InvalidArgumentError("the prompt is empty");
      }
      conversation.add_turns(prompt.get<std::string>());
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        "expected \"prompt\" with text, or \"messages\" or \"conversations\" "
        "with a list, in " +
        Excerpt(object));
  }

  const WorkloadOptions& options_;
  const int count_;
  const absl::string_view text_;
  absl::string_view rest_;
  Workload workload_;
};

}  // namespace

absl::StatusOr<Workload> ReadPromptFile(const WorkloadOptions& options,
                                        int count) {
  const std::filesystem::path path = options.prompt_file;
  const auto invalid = [&](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ": ", why));
  };
  const std::string kind = absl::AsciiStrToLower(path.extension().string());
  if (kind != ".txt" && kind != ".json" && kind != ".jsonl") {
    return invalid("the name must end in .txt, .json or .jsonl");
  }
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  Reader reader(options, file.contents(), count);
  const absl::Status read =
      kind == ".txt" ? reader.ReadLines() : reader.ReadObjects();
  if (!read.ok()) return invalid(read.message());
  Workload& workload = reader.workload();
  if (workload.conversations().empty()) return invalid("holds no prompt");
  workload.set_source(Printable(path.filename().string()));
  return std::move(workload);
}

}  // namespace kdtree::load
