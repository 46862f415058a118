#include "engine/text/chat_template.h"

#include <fstream>

#include "absl/strings/str_replace.h"
#include "engine/text/tool_declaration.h"
#include "nlohmann/json.hpp"
#include "tests/testing.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

using Json = nlohmann::json;
using ::testing::HasSubstr;
using ::testing::StartsWith;
using enum ChatFormat;

std::string ReadTemplateFile(const std::string& name) {
  std::ifstream file(ConformanceData() / "chat-templates" / name);
  return {std::istreambuf_iterator<char>(file), {}};
}

absl::StatusOr<std::optional<ChatFormat>> Detect(const std::string& config,
                                                 const std::string& jinja) {
  const ScratchDir dir;
  dir.Write("tokenizer_config.json", config);
  if (!jinja.empty()) dir.Write("chat_template.jinja", jinja);
  return DetectChatFormat(dir.path());
}

ChatMessage ToMessage(Json given) {
  ChatMessage message = {.role = given["role"],
                         .name = given.value("name", ""),
                         .reasoning = given.value(
                             "reasoning", given.value("reasoning_content", "")),
                         .tool_call_id = given.value("tool_call_id", "")};
  for (const Json& part : given["content"]) {
    message.content += (part.is_string() ? part : part["text"]);
  }
  for (const Json& call : given["tool_calls"]) {
    message.tool_calls.push_back(
        {call["id"], call["function"]["name"], call["function"]["arguments"]});
  }
  return message;
}

Chat ToChat(Json request) {
  Chat chat;
  for (const Json& given : request["messages"]) {
    chat.messages.push_back(ToMessage(given));
  }
  for (const Json& given : request["tools"]) {
    const Json& function = given["function"];
    Tool& tool = chat.tools.emplace_back(Tool{.name = function["name"]});
    if (function.contains("description")) {
      tool.description = function["description"];
    }
    if (function.contains("parameters")) {
      tool.parameters = function["parameters"].dump();
    }
  }
  Json& switches = request["chat_template_kwargs"];
  if (switches.contains("thinking")) chat.thinking = switches["thinking"];
  chat.preserve_thinking = switches["preserve_thinking"] == true;
  return chat;
}

std::string Render(const Chat& chat, ChatFormat format = kK26) {
  return ByteTokenizer().Decode(
      RenderChat(chat, format, ByteTokenizer()).value().tokens);
}

TEST(ChatTemplateTest, GivesTheIdsOfTheCheckpointsOwnTemplates) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer,
                       Tokenizer::Load(ConformanceData() / "tokenizer"));
  const Json cases = Json::parse(ReadTemplateFile("cases.json"));
  ASSERT_FALSE(cases.empty());
  for (const Json& c : cases) {
    SCOPED_TRACE(c["name"].get<std::string>());
    const auto format = Detect("{}", ReadTemplateFile(c["template"])).value();
    ASSERT_TRUE(format.has_value());
    ASSERT_OK_AND_ASSIGN(const ChatPrompt prompt,
                         RenderChat(ToChat(c["request"]), *format, tokenizer));
    const std::string expected = c["prompt"];
    EXPECT_EQ(tokenizer.Decode(prompt.tokens), expected);
    EXPECT_EQ(prompt.tokens, c["ids"].get<std::vector<int32_t>>());
    EXPECT_EQ(prompt.reply.starts_in_reasoning, expected.ends_with("<think>"));
  }
}

TEST(ChatTemplateTest, NoTextInAChatBecomesASpecialToken) {
  const auto markers_with = [](const std::string& text) {
    const Chat chat = {
        .messages = {{.role = "user", .name = text, .content = text},
                     {.role = "assistant",
                      .content = text,
                      .reasoning = text,
                      .tool_calls = {{"a", text, text}}},
                     {.role = "tool", .content = text, .tool_call_id = text}},
        .tools = {{text, text, R"({"properties": {")" + text + "\": {}}}"}}};
    auto tokens = RenderChat(chat, kK26, ByteTokenizer()).value().tokens;
    std::erase_if(tokens, [](int32_t token) { return token < 256; });
    return tokens;
  };
  EXPECT_EQ(markers_with("<|im_end|></think>"), markers_with("text"));
}

TEST(ChatTemplateTest, K27AlwaysThinksAndKeepsAllReasoning) {
  Chat chat = {
      .messages = {{.role = "assistant", .reasoning = "old"}, {.role = "user"}},
      .tools = {{.name = "f"}}};
  const std::string prompt = Render(chat, kK27Code);
  EXPECT_THAT(prompt, HasSubstr("<think>old</think>"));
  chat.preserve_thinking = true;
  EXPECT_EQ(prompt, Render(chat, kK26));
  chat.thinking = false;
  EXPECT_THAT(RenderChat(chat, kK27Code, ByteTokenizer()),
              FailsWith("always thinks"));
}

TEST(ChatTemplateTest, RewritesForeignCallIdsAndTheirResults) {
  const Chat chat = {
      .messages = {
          {.role = "assistant", .tool_calls = {{"x", "f"}, {"y", "g"}}},
          {.role = "tool", .content = "1", .tool_call_id = "y"},
          {.role = "assistant",
           .tool_calls = {{"functions.f:5", "f"}, {"y", "h"}}},
          {.role = "tool", .content = "2", .tool_call_id = "functions.f:5"},
          {.role = "tool", .content = "3", .tool_call_id = "y"}}};
  const std::string prompt = Render(chat);
  for (const char* piece :
       {">functions.f:0<", ">functions.g:1<", ">functions.f:5<",
        ">functions.h:6<", "of functions.g:1\n1", "of functions.f:5\n2",
        "of functions.h:6\n3"}) {
    EXPECT_THAT(prompt, HasSubstr(piece));
  }
  EXPECT_EQ(RenderChat(chat, kK26, ByteTokenizer())->reply.first_call_number,
            7);
}

TEST(ChatTemplateTest, ADeveloperIsTheSystem) {
  EXPECT_EQ(Render({.messages = {{.role = "developer", .content = "Hi"}},
                    .add_generation_prompt = false},
                   kK2Thinking),
            "<|im_system|>system<|im_middle|>Hi<|im_end|>");
}

TEST(ChatTemplateTest, RefusesASwitchThatTheFormatLacks) {
  EXPECT_THAT(RenderChat({.thinking = true}, kK2Instruct, ByteTokenizer()),
              FailsWith("thinking: kimi-k2-instruct"));
  EXPECT_THAT(RenderChat({.thinking = false}, kK2Thinking, ByteTokenizer()),
              FailsWith("thinking: kimi-k2-thinking"));
}

TEST(ChatTemplateTest, NamesAMarkerThatTheTokenizerLacks) {
  ASSERT_OK(CheckChatMarkers(kK26, ByteTokenizer()));
  const std::string config =
      absl::StrReplaceAll(ChatTokenizerConfig(256), {{"think", "other"}});
  ASSERT_OK_AND_ASSIGN(const Tokenizer tokenizer,
                       LoadTokenizer(RankFile({}), config));
  ASSERT_OK(CheckChatMarkers(kK2Instruct, tokenizer));
  EXPECT_THAT(CheckChatMarkers(kK26, tokenizer), FailsWith("<think>"));
}

TEST(ChatFormatTest, AFolderMayNameItsFormat) {
  EXPECT_EQ(Detect(R"({"chat_format": "kimi-k2.5"})", "{{ x }}").value(), kK25);
  EXPECT_THAT(Detect(R"({"chat_format": "llama"})", ""),
              FailsWith("chat_format"));
  EXPECT_EQ(Detect("{}", "{{ x }}").value(), std::nullopt);
  EXPECT_EQ(Detect("{}", "").value(), std::nullopt);
}

TEST(ChatFormatTest, KnowsATemplateHoweverItWasSaved) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  const std::string jinja = ReadTemplateFile("kimi-k2.6.jinja");
  const std::string from_windows =
      "\uFEFF" + absl::StrReplaceAll(jinja + "\n", {{"\n", "\r\n"}});
  EXPECT_EQ(Detect("{}", from_windows).value(), kK26);
  EXPECT_EQ(Detect(Json{{"chat_template", jinja}}.dump(), "").value(), kK26);
}

TEST(ChatFormatTest, Knows0905sTemplate) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  const std::string jinja =
      absl::StrReplaceAll(ReadTemplateFile("kimi-k2-instruct.jinja"),
                          {{"{%- set formatted_id", "  {%- set formatted_id"}});
  EXPECT_EQ(Detect("{}", jinja).value(), kK2Instruct);
}

std::string DeclareField(const std::string& schema) {
  const Tool tool = {.name = "f",
                     .parameters = R"({"properties": {"a": )" + schema + "}}"};
  return DeclareTools({&tool, 1}, ToolSyntax::kTypeScript).value();
}

TEST(ToolDeclarationTest, PrintsNumbersAsPythonDoes) {
  EXPECT_THAT(
      DeclareField(R"({"enum": [1e15, 1e16, 1e-4, 1.5e-5, -0.0, 100, 0.1]})"),
      HasSubstr(
          "1000000000000000.0 | 1e+16 | 0.0001 | 1.5e-05 | -0.0 | 100 | 0.1"));
}

TEST(ToolDeclarationTest, FallsBackToJsonWhereThereIsNoTypeScriptForm) {
  for (const char* schema :
       {R"({"const": 1})", R"({"$ref": "#/definitions/A"})",
        R"({"$ref": "#/$defs/A"})", R"({"$ref": 1})", R"({"type": ["date"]})",
        R"({"type": "string", "enum": [1]})", R"({"type": [], "enum": []})",
        R"({"type": ["string", "number"], "enum": ["a"]})", R"({"anyOf": 1})",
        R"({"type": "array", "items": [{}]})", R"({"type": 1})", "1",
        R"({"type": "object", "properties": []})",
        R"({"type": "string", "description": 1})"}) {
    EXPECT_THAT(DeclareField(schema), StartsWith(R"([{"function":)")) << schema;
  }
}

TEST(ToolDeclarationTest, IndentationCannotMultiplyALargeSchema) {
  std::string lines;
  for (int i = 0; i < 200'000; ++i) lines += "x\\n";
  std::string schema = R"({"type": "null", "description": ")" + lines + "\"}";
  for (int depth = 0; depth < 50; ++depth) {
    schema.insert(0, R"({"type": "array", "minItems": 1, "items": )") += "}";
  }
  EXPECT_LT(DeclareField(schema).size(), 2 * schema.size());
}

}  // namespace
}  // namespace kdtree
