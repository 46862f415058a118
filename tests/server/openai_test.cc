#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "engine/text/tokenizer.h"
#include "nlohmann/json.hpp"
#include "server/openai/server.h"
#include "tests/server/fake_engine.h"
#include "tests/server/http_client.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using Json = nlohmann::json;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;

constexpr char kChat[] = "/v1/chat/completions";
constexpr char kText[] = "/v1/completions";

// A small request to `path`, with `fields` added to it.
std::string Post(const std::string& path, const std::string& fields = "") {
  Json body = Json::parse(
      path == kText ? R"({"prompt": "Hi"})"
                    : R"({"messages": [{"role": "user", "content": "Hi"}]})");
  body.update(Json::parse("{" + fields + "}"));
  return HttpPost(path, body.dump());
}

// The objects of a stream, which must end properly.
std::vector<Json> Events(const HttpResponse& response) {
  EXPECT_THAT(response.body, EndsWith("data: [DONE]\n\n"));
  std::vector<Json> events;
  for (const absl::string_view event : absl::StrSplit(response.body, "\n\n")) {
    if (!event.empty() && event != "data: [DONE]") {
      events.push_back(Json::parse(event.substr(event.find('{'))));
    }
  }
  return events;
}

// Adds a stream's `piece` to `whole`, as clients do.
void Join(const Json& piece, Json& whole) {
  if (piece.is_string() && whole.is_string()) {
    whole.get_ref<std::string&>() += piece.get<std::string>();
  } else if (piece.is_array()) {
    for (const Json& item : piece) {
      Join(item, whole[item.contains("index") ? item["index"].get<size_t>()
                                              : whole.size()]);
    }
    if (whole.is_null()) whole = Json::array();
  } else if (piece.is_object()) {
    for (const auto& [key, value] : piece.items()) {
      if (key != "index") Join(value, whole[key == "delta" ? "message" : key]);
    }
  } else if (!piece.is_null()) {
    whole = piece;
  }
}

// The choices and usage of a stream or of a whole answer, in one form.
Json Answer(const std::vector<Json>& parts) {
  Json answer;
  for (const Json& part : parts) {
    Join(part["choices"], answer["choices"]);
    if (part.contains("usage")) answer["usage"] = part["usage"];
  }
  // It alone depends on how the tokens were grouped.
  if (answer["usage"].is_object()) answer["usage"].erase("target_forwards");
  return answer;
}

class OpenAiTest : public testing::Test {
 protected:
  void Listen(bool replace_images = false) {
    server_ = OpenAiServer::Listen(
                  {.http = {.port = 0}, .replace_images = replace_images})
                  .value();
    client_.emplace(server_->address());
  }

  void SetUp() override {
    Listen();
    server_->Serve(engine_, "fake");
  }

  // Sends `request`, which the model answers with `output`.
  HttpResponse Ask(
      const std::string& request, const std::string& output = "ok<|im_end|>",
      const std::function<bool(size_t)>& ends_run = [](size_t) {
        return true;
      }) {
    const RequestId id = engine_.submitted();
    client_->Send(request);
    engine_.Play(id, output, ends_run);
    return client_->Read();
  }

  // What the engine is given for `request`.
  Request Submitted(const std::string& request) {
    EXPECT_EQ(Ask(request).status, 200);
    return engine_.AwaitRequest(engine_.submitted() - 1);
  }

  std::string PromptOf(const std::string& fields) {
    return engine_.tokenizer()->Decode(Submitted(Post(kChat, fields)).prompt);
  }

  Json ErrorOf(const std::string& request, int status) {
    const HttpResponse response = client_->Ask(request);
    EXPECT_EQ(response.status, status) << response.body;
    return Json::parse(response.body)["error"];
  }

  FakeEngine engine_;
  std::unique_ptr<OpenAiServer> server_;
  std::optional<HttpClient> client_;
};

TEST_F(OpenAiTest, EveryRequestFieldReachesTheEngine) {
  const Request got = Submitted(Post(kText, R"(
      "model": "fake", "temperature": 0, "top_p": 0.25, "top_k": -1, "seed": -2,
      "max_tokens": 2.0, "stop": "END", "stop_token_ids": [7], "logprobs": 3,
      "ignore_eos": true, "disable_speculation": true, "cache_salt": "s",
      "min_p": 0.5, "frequency_penalty": 1, "presence_penalty": -1,
      "repetition_penalty": 2, "logit_bias": {"9": -3}, "min_tokens": 1)"));
  EXPECT_THAT(got.prompt, ElementsAre('H', 'i'));
  EXPECT_EQ(got.sampling.temperature, 0);
  EXPECT_EQ(got.sampling.top_p, 0.25f);
  EXPECT_EQ(got.sampling.top_k, 0);
  EXPECT_EQ(got.sampling.seed, ~uint64_t{1});
  EXPECT_EQ(got.max_tokens, 2);
  EXPECT_THAT(got.stop, ElementsAre("END"));
  EXPECT_THAT(got.stop_token_ids, ElementsAre(7));
  EXPECT_EQ(got.logprobs, 3);
  EXPECT_TRUE(got.ignore_eos);
  EXPECT_TRUE(got.disable_speculation);
  EXPECT_EQ(got.cache_salt, "s");
  EXPECT_EQ(got.sampling.min_p, 0.5f);
  EXPECT_EQ(got.sampling.frequency_penalty, 1);
  EXPECT_EQ(got.sampling.presence_penalty, -1);
  EXPECT_EQ(got.sampling.repetition_penalty, 2);
  EXPECT_THAT(got.logit_bias, ElementsAre(std::pair(9, -3)));
  EXPECT_EQ(got.min_tokens, 1);
  EXPECT_FALSE(got.reply);
  EXPECT_EQ(Submitted(Post(kText)).max_tokens, 16);
  EXPECT_EQ(Submitted(Post(kChat, R"("max_completion_tokens": 9)")).max_tokens,
            9);
}

TEST_F(OpenAiTest, AcceptsNullsMetadataAndNeutralValues) {
  EXPECT_EQ(PromptOf(R"(
      "stop": null, "anything": null, "user": "u", "store": false, "n": 1,
      "metadata": {"a": "b"}, "response_format": {"type": "text"}, "tools": [],
      "tool_choice": "auto", "presence_penalty": 0, "logit_bias": {},
      "reasoning_effort": "high", "verbosity": "medium",
      "prompt_cache_options": {"ttl": "30m"}, "prediction": {"content": "a"},
      "messages": [{"role": "user", "refusal": null, "cache_control": {},
                    "content": [{"type": "text", "text": "H"},
                                {"type": "text", "text": "i"}]}])"),
            PromptOf(""));
}

TEST_F(OpenAiTest, KnowsEachSpellingOfTheThinkingSwitch) {
  EXPECT_THAT(PromptOf(""), EndsWith("<think>"));
  for (const char* off :
       {R"("chat_template_kwargs": {"thinking": false})",
        R"("chat_template_kwargs": {"enable_thinking": false})",
        R"("thinking": {"type": "disabled"})",
        R"("reasoning_effort": "none")"}) {
    EXPECT_THAT(PromptOf(off), EndsWith("<think></think>")) << off;
  }
}

TEST_F(OpenAiTest, KeepsEarlierReasoningOnMoonshotsSwitch) {
  const std::string history =
      R"("messages": [{"role": "assistant", "reasoning_content": "old"}])";
  EXPECT_THAT(PromptOf(history), testing::Not(HasSubstr("old")));
  EXPECT_THAT(
      PromptOf(history + R"(, "thinking": {"type": "enabled", "keep": "all"})"),
      HasSubstr("<think>old</think>"));
}

TEST_F(OpenAiTest, ToolChoiceNoneReturnsNoCallEvenIfTheModelMakesOne) {
  const Json answer = Json::parse(
      Ask(Post(kChat, R"("tool_choice": "none")"),
          "</think>a<|tool_call_begin|>f:0<|tool_call_end|><|im_end|>")
          .body);
  EXPECT_EQ(answer["choices"][0]["message"],
            Json({{"role", "assistant"}, {"content", "a"}}));
}

TEST_F(OpenAiTest, RefusesByNameBeforeAStreamStarts) {
  const struct {
    const char* path;
    const char* param;
    const char* fields;
  } kRefusals[] = {
      {kChat, "no_such_field", R"("no_such_field": 1)"},
      {kChat, "temperature", R"("temperature": "hot")"},
      {kChat, "temperature", R"("temperature": 1e300)"},
      {kChat, "top_p", R"("top_p": 2)"},
      {kChat, "top_k", R"("top_k": 1.5)"},
      {kChat, "seed", R"("seed": "7")"},
      {kChat, "stop", R"("stop": [1])"},
      {kChat, "n", R"("n": 0)"},
      {kChat, "n", R"("n": 129)"},
      {kChat, "logit_bias.x", R"("logit_bias": {"x": 1})"},
      {kChat, "max_completion_tokens", R"("max_completion_tokens": 0)"},
      {kChat, "top_logprobs", R"("top_logprobs": 2)"},
      {kChat, "top_logprobs", R"("logprobs": true, "top_logprobs": 21)"},
      {kChat, "messages", R"("messages": [])"},
      {kChat, "messages[0]", R"("messages": ["Hi"])"},
      {kChat, "messages[0].role", R"("messages": [{"content": "Hi"}])"},
      {kChat, "messages[0].content", R"("messages": [{"content": 1}])"},
      {kChat, "messages[0].partial", R"("messages": [{"partial": true}])"},
      {kChat, "messages[0].content[0].type",
       R"("messages": [{"content": [{"type": "input_audio"}]}])"},
      {kChat, "chat_template_kwargs.x", R"("chat_template_kwargs": {"x": 1})"},
      {kChat, "reasoning_effort", R"("reasoning_effort": "low")"},
      {kChat, "thinking.keep", R"("thinking": {"keep": "some"})"},
      {kChat, "verbosity", R"("verbosity": "low")"},
      {kChat, "thinking",
       R"("thinking": {"type": "enabled"}, "reasoning_effort": "none")"},
      {kChat, "response_format",
       R"("response_format": {"type": "json_object"}, "min_tokens": 1)"},
      {kChat, "response_format", R"("response_format": {"type": "json_schema",
          "json_schema": {"schema": {"not": {}}}})"},
      {kChat, "response_format.type", R"("response_format": {"type": "xml"})"},
      {kChat, "response_format.json_schema.schema",
       R"("response_format": {"type": "json_schema"})"},
      {kChat, "tool_choice", R"("tool_choice": "any")"},
      {kChat, "tool_choice", R"("tool_choice": "required")"},
      {kChat, "tool_choice", R"("tool_choice": {"function": {"name": "f"}})"},
      {kChat, "tools[0].type", R"("tools": [{"type": "web_search"}])"},
      {kChat, "tools[1].name", R"("tools": [{"function": {"name": "f"}},
          {"function": {"name": "f"}}])"},
      {kText, "suffix", R"("suffix": "x")"},
      {kText, "prompt", R"("prompt": null)"},
      {kText, "prompt", R"("prompt": [])"},
      {kText, "prompt", R"("prompt": [1, "a"])"},
      {kText, "prompt", R"("prompt": [[1], [512]])"},
      {kText, "prompt", R"("prompt": [4294967297])"},
  };
  for (const auto& [path, param, fields] : kRefusals) {
    SCOPED_TRACE(fields);
    Json error =
        ErrorOf(Post(path, absl::StrCat(R"("stream": true, )", fields)), 400);
    EXPECT_EQ(error["param"], param);
    EXPECT_EQ(error["type"], "invalid_request_error");
  }
  const std::string scored =
      R"("echo": true, "logprobs": 20, "n": 128, "prompt": ")";
  EXPECT_EQ(
      ErrorOf(Post(kText, scored + std::string(400, 'x') + '"'), 400)["param"],
      "logprobs");
  EXPECT_EQ(engine_.submitted(), 0);
}

// The tokenizer stands in for a slow compiler: the same thread would use both.
TEST_F(OpenAiTest, ANewSchemaHoldsUpNoOtherRequest) {
  engine_.HoldTokenizer(true);
  client_->Send(Post(kChat, R"("response_format": {"type": "json_schema",
      "json_schema": {"schema": {"const": "slow"}}})"));
  EXPECT_EQ(HttpClient(server_->address()).Ask(HttpGet("/health")).status, 200);
  engine_.HoldTokenizer(false);
  engine_.Play(0, R"(</think>"slow"<|im_end|>)");
  EXPECT_EQ(client_->Read().status, 200);
}

TEST_F(OpenAiTest, RefusesBodiesThatAreNotSoundJson) {
  std::string many = R"({"prompt": [1)";
  for (size_t i = 0; i < kMaxJsonValues; ++i) many += ",1";
  const std::pair<std::string, std::string> bodies[] = {
      {"", "not JSON"},
      {"[]", "not a JSON object"},
      {"{\"prompt\": \"\xff\"}", "not JSON"},
      {R"({"top_p": 1e999})", "overflow"},
      {R"({"n": 1, "n": 2})", "repeated"},
      {R"({"a": )" + std::string(1 << 20, '['), "64 deep"},
      {many + "]}", "values"}};
  for (const auto& [body, why] : bodies) {
    EXPECT_THAT(
        ErrorOf(HttpPost(kText, body), 400)["message"].get<std::string>(),
        HasSubstr(why));
  }
}

TEST_F(OpenAiTest, ErrorsHaveTheCodesThatClientsActOn) {
  EXPECT_EQ(ErrorOf(Post(kChat, R"("model": "other")"), 404)["code"],
            "model_not_found");
  for (const std::string& fields :
       {std::string(R"("max_tokens": 999)"),
        R"("prompt": ")" + std::string(FakeEngine::kContext, 'x') + '"'}) {
    EXPECT_EQ(ErrorOf(Post(kText, fields), 400)["code"],
              "context_length_exceeded");
  }
  ErrorOf(HttpGet("/v1/other"), 404);
  ErrorOf(HttpGet(kChat), 405);
  engine_.SetWaitingRequests(kMaxWaitingRequests);
  ErrorOf(Post(kChat), 429);
}

TEST_F(OpenAiTest, ImagesAreRefusedOrReplaced) {
  const std::string image = R"("messages": [{"role": "user", "content": [
      {"type": "image_url", "image_url": {"url": "data:,"}}]}])";
  EXPECT_THAT(ErrorOf(Post(kChat, image), 400)["message"].get<std::string>(),
              HasSubstr("--replace-images"));
  Listen(/*replace_images=*/true);
  server_->Serve(engine_, "fake");
  EXPECT_THAT(PromptOf(image), HasSubstr("[image omitted"));
}

TEST_F(OpenAiTest, WritesAChatAnswerInOpenAisForm) {
  Json answer = Json::parse(
      Ask(Post(kChat), "Hm<|tool_call_begin|>f:0<|tool_call_end|><|im_end|>")
          .body);
  EXPECT_THAT(answer["id"].get<std::string>(),
              testing::StartsWith("chatcmpl-"));
  answer.erase("id");
  EXPECT_EQ(answer.erase("created"), 1);
  EXPECT_EQ(answer, Json::parse(R"({
      "object": "chat.completion", "model": "fake",
      "choices": [{
        "index": 0, "finish_reason": "tool_calls", "logprobs": null,
        "message": {
          "role": "assistant", "content": null,
          "reasoning": "Hm", "reasoning_content": "Hm",
          "tool_calls": [{"id": "functions.f:0", "type": "function",
                          "function": {"name": "f", "arguments": "{}"}}]}}],
      "usage": {"prompt_tokens": 21, "completion_tokens": 8, "total_tokens": 29,
                "prompt_tokens_details": {"cached_tokens": 0},
                "target_forwards": 8}})"));
}

TEST_F(OpenAiTest, Scenario2_5_AStreamEqualsTheWholeAnswerWhereverItIsSplit) {
  const std::string output =
      "H😀<|tool_calls_section_begin|>"
      "<|tool_call_begin|>f:0\n<|tool_call_argument_begin|>{ }<|tool_call_end|>"
      "<|tool_call_begin|>g:1<|tool_call_argument_begin|>[é]<|tool_call_end|>"
      "<|tool_calls_section_end|>xEND?<|im_end|>";
  const std::pair<const char*, std::string> requests[] = {
      {kChat, R"("logprobs": true, "top_logprobs": 1, "stop": "END!")"},
      {kChat, R"("max_tokens": 32, "stop": "END!")"},
      {kChat, R"("stop": "END")"},
      {kText, R"("logprobs": 1, "max_tokens": 99)"},
      {kText, R"("echo": true, "max_tokens": 3)"},
      {kText, R"("echo": true, "max_tokens": 3, "logprobs": 1)"}};
  for (const auto& [path, fields] : requests) {
    const Json whole =
        Answer({Json::parse(Ask(Post(path, fields), output).body)});
    const std::string streamed = Post(
        path,
        fields +
            R"(, "stream": true, "stream_options": {"include_usage": true})");
    const size_t tokens = whole["usage"]["completion_tokens"];
    for (size_t cut = 0; cut <= tokens; ++cut) {
      const std::vector<Json> events = Events(Ask(
          streamed, output, [&](size_t n) { return cut == 0 || n == cut; }));
      ASSERT_EQ(Answer(events), whole) << fields << ", cut at " << cut;
      ASSERT_EQ(events.back()["choices"], Json::array());
      ASSERT_TRUE(events.end()[-2]["choices"][0]["finish_reason"].is_string());
    }
  }
}

TEST_F(OpenAiTest, EachPromptGetsNChoicesAndCountsOnce) {
  client_->Send(Post(kText, R"("prompt": ["a", [98, 99]], "n": 2, "seed": 5)"));
  for (const RequestId id : {3, 1, 0, 2}) {
    const Request request = engine_.AwaitRequest(id);
    EXPECT_EQ(request.prompt.size(), 1 + id / 2);
    EXPECT_EQ(request.sampling.seed, 5 + id % 2);
    engine_.Play(id, absl::StrCat(id, "<|im_end|>"));
  }
  const Json answer = Json::parse(client_->Read().body);
  for (const int index : {0, 1, 2, 3}) {
    EXPECT_EQ(answer["choices"][index]["text"], absl::StrCat(index));
  }
  EXPECT_EQ(answer["usage"]["prompt_tokens"], 3);
  EXPECT_EQ(answer["usage"]["completion_tokens"], 8);
}

TEST_F(OpenAiTest, Scenario4_1_AClosedSocketCancelsEveryChoice) {
  for (const char* stream : {"true", "false"}) {
    const RequestId first = engine_.submitted();
    client_->Send(Post(kChat, absl::StrCat(R"("n": 2, "stream": )", stream)));
    engine_.AwaitRequest(first + 1);
    client_.emplace(server_->address());
    EXPECT_TRUE(absl::IsCancelled(engine_.AwaitCancel(first)));
    EXPECT_TRUE(absl::IsCancelled(engine_.AwaitCancel(first + 1)));
  }
}

TEST_F(OpenAiTest, Scenario4_3_AClientThatStopsReadingHarmsNoOther) {
  HttpClient stalled(server_->address());
  stalled.Send(Post(kText, R"("stream": true)"));
  engine_.AwaitRequest(0);
  while (engine_.Emit(0, TextDelta(std::string(1000, 'x')))) {
  }
  EXPECT_EQ(Ask(Post(kText)).status, 200);
  EXPECT_THAT(
      Events(stalled.Read()).back()["error"]["message"].get<std::string>(),
      HasSubstr("behind"));
}

TEST_F(OpenAiTest, AFailedChoiceEndsTheOthers) {
  client_->Send(Post(kChat, R"("n": 2)"));
  engine_.AwaitRequest(1);
  engine_.Cancel(0, absl::InternalError("broke"));
  EXPECT_EQ(client_->Read().status, 500);
  EXPECT_THAT(engine_.AwaitCancel(1), FailsWith("broke"));
  EXPECT_EQ(Ask(Post(kChat)).status, 200);
}

TEST_F(OpenAiTest, Scenario4_8_ServesOnlyBetweenLoadingAndDraining) {
  Listen();
  ErrorOf(HttpGet("/health"), 503);
  server_->Serve(engine_, "fake");
  EXPECT_EQ(client_->Ask(HttpGet("/health")).status, 200);

  HttpClient finishing(server_->address()), endless(server_->address());
  finishing.Send(Post(kText));
  engine_.AwaitRequest(0);
  endless.Send(Post(kText, R"("stream": true)"));
  engine_.AwaitRequest(1);
  EXPECT_EQ(server_->open_requests(), 2);
  server_->Drain();
  ErrorOf(HttpGet("/health"), 503);
  ErrorOf(Post(kText), 503);
  engine_.Play(0, "<|im_end|>");
  EXPECT_EQ(finishing.Read().status, 200);

  server_.reset();
  EXPECT_TRUE(absl::IsUnavailable(engine_.AwaitCancel(1)));
  EXPECT_THAT(endless.ReadToEnd(), HasSubstr("the server is shutting down"));
}

TEST_F(OpenAiTest, WithoutATokenizerItSpeaksTokenIds) {
  FakeEngine engine(/*has_tokenizer=*/false);
  engine.on_submit = [&](RequestId id) { engine.Emit(id, LastDelta("a")); };
  Listen();
  server_->Serve(engine, "fake");
  const Json answer =
      Json::parse(client_->Ask(Post(kText, R"("prompt": [1])")).body);
  EXPECT_EQ(answer["choices"][0]["token_ids"], Json::array({97}));
  EXPECT_EQ(
      ErrorOf(Post(kText, R"("prompt": [1], "echo": true)"), 400)["param"],
      "echo");
  EXPECT_EQ(ErrorOf(Post(kChat), 400)["param"], "messages");
  server_.reset();
}

}  // namespace
}  // namespace kdtree
