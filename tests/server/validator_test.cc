#include "server/request/validator.h"

#include <limits>

#include "server/limits.h"
#include "tests/server/fake_engine.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;
using Ids = std::vector<int32_t>;
using Stops = std::vector<std::string>;

constexpr int kC = FakeEngine::kContext;
constexpr int kV = FakeEngine::kVocabSize;
constexpr int kIntMax = std::numeric_limits<int>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Refusal {
  std::string field;
  ClientRequest asked;
};

void ExpectRefused(const std::vector<Refusal>& refusals,
                   bool has_tokenizer = true) {
  const FakeEngine engine(has_tokenizer);
  for (int row = 0; const Refusal& refusal : refusals) {
    SCOPED_TRACE(testing::Message() << "row " << row++);
    const absl::Status status = Validate(refusal.asked, engine).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
    EXPECT_THAT(std::string(status.message()),
                StartsWith(refusal.field + ": "));
  }
}

TEST(ValidatorTest, RefusesValuesOutOfRange) {
  ExpectRefused({
      {"prompt", {}},
      {"prompt", {.prompt = ""}},
      {"prompt", {.prompt = "\xff"}},
      {"prompt_ids", {.prompt = Ids{}}},
      {"temperature", {.prompt = "a", .temperature = -0.1f}},
      {"top_p", {.prompt = "a", .top_p = 0}},
      {"top_p", {.prompt = "a", .top_p = 1.01f}},
      {"top_k", {.prompt = "a", .top_k = -1}},
      {"min_p", {.prompt = "a", .min_p = -0.1f}},
      {"min_p", {.prompt = "a", .min_p = 1.1f}},
      {"frequency_penalty", {.prompt = "a", .frequency_penalty = 2.1f}},
      {"presence_penalty", {.prompt = "a", .presence_penalty = -2.1f}},
      {"repetition_penalty", {.prompt = "a", .repetition_penalty = 0}},
      {"logit_bias", {.prompt = "a", .logit_bias = {{1, 101}}}},
      {"min_tokens", {.prompt = "a", .min_tokens = -1}},
      {"min_tokens", {.prompt = "a", .max_tokens = 2, .min_tokens = 3}},
      {"max_tokens", {.prompt = "a", .max_tokens = 0}},
      {"max_tokens", {.prompt = "a", .max_tokens = kC}},
      {"max_tokens", {.prompt = "a", .max_tokens = kIntMax}},
      {"stop", {.prompt = "a", .stop = {"x", ""}}},
      {"stop", {.prompt = "a", .stop = Stops(kMaxStopStrings + 1, "x")}},
      {"stop",
       {.prompt = "a", .stop = {std::string(kMaxStopStringBytes + 1, 'x')}}},
      {"stop_token_ids",
       {.prompt = "a", .stop_token_ids = Ids(kMaxStopTokenIds + 1, 1)}},
      {"logprobs", {.prompt = "a", .logprobs = -1}},
      {"logprobs", {.prompt = "a", .logprobs = kMaxTopTokens + 1}},
  });
}

TEST(ValidatorTest, RefusesAnUnsoundChat) {
  const ChatMessage hello = {.role = "user", .content = "Hello"};
  const auto second = [&](const ChatMessage& message) {
    return ClientRequest{.prompt = Chat{.messages = {hello, message}}};
  };
  const auto offering = [&](const Tool& tool) {
    return ClientRequest{.prompt = Chat{.messages = {hello}, .tools = {tool}}};
  };
  ExpectRefused({
      {"messages", {.prompt = Chat{}}},
      {"messages",
       {.prompt = Chat{.messages = std::vector(kMaxMessages + 1, hello)}}},
      {"messages", second({.role = "user", .content = std::string(kC, 'x')})},
      {"messages[1].role", second({.role = "robot"})},
      {"messages[1].tool_call_id", second({.role = "tool"})},
      {"messages[1].tool_call_id",
       second({.role = "user", .tool_call_id = "a"})},
      {"messages[1].reasoning", second({.role = "user", .reasoning = "Hm"})},
      {"messages[1].tool_calls",
       second({.role = "user", .tool_calls = {{.name = "f"}}})},
      {"messages[1].tool_calls",
       second({.role = "assistant", .tool_calls = {{.id = "a"}}})},
      {"tools[0].name", offering({})},
      {"tools[0].parameters", offering({.name = "f", .parameters = "[]"})},
      {"tools[0].parameters",
       offering({.name = "f", .parameters = R"({"not": {}})", .strict = true})},
      {"tools",
       offering({.name = "f", .description = std::string(kMaxToolBytes, 'x')})},
  });
  ExpectRefused({{"messages", second(hello)}}, /*has_tokenizer=*/false);
}

TEST(ValidatorTest, Scenario4_5_RefusesIdsOutsideTheVocabulary) {
  for (const int32_t id : {-1, kV, kIntMax}) {
    ExpectRefused({
        {"prompt_ids", {.prompt = Ids{1, id}}},
        {"stop_token_ids", {.prompt = "a", .stop_token_ids = {1, id}}},
        {"stop_token_ids",
         {.prompt = "a", .min_tokens = 1, .stop_token_ids = {id}}},
        {"logit_bias", {.prompt = "a", .logit_bias = {{1, 1}, {id, 1}}}},
    });
    EXPECT_THAT(DetokenizeIds(Ids{1, id}, FakeEngine()),
                FailsWith("token_ids: id"));
  }
}

TEST(ValidatorTest, Scenario4_6_RefusesNonFiniteFloats) {
  for (const float value : {kNan, kInfinity, -kInfinity}) {
    ExpectRefused({
        {"temperature", {.prompt = "a", .temperature = value}},
        {"top_p", {.prompt = "a", .top_p = value}},
        {"min_p", {.prompt = "a", .min_p = value}},
        {"frequency_penalty", {.prompt = "a", .frequency_penalty = value}},
        {"presence_penalty", {.prompt = "a", .presence_penalty = value}},
        {"repetition_penalty", {.prompt = "a", .repetition_penalty = value}},
        {"logit_bias", {.prompt = "a", .logit_bias = {{1, value}}}},
    });
  }
}

TEST(ValidatorTest, Scenario4_6_TinyTemperatureIsGreedy) {
  ASSERT_OK_AND_ASSIGN(
      const Request request,
      Validate({.prompt = "a", .temperature = 1e-30f}, FakeEngine()));
  EXPECT_EQ(request.sampling.temperature, 0);
}

TEST(ValidatorTest, Scenario4_7_RefusesAPromptThatFillsTheContext) {
  ExpectRefused({
      {"prompt_ids", {.prompt = Ids(kC, 1)}},
      {"prompt_ids", {.prompt = Ids(kC + 1, 1)}},
      {"prompt", {.prompt = std::string(kC, 'a')}},
  });
}

TEST(ValidatorTest, RefusesTextWithoutATokenizer) {
  ExpectRefused({{"prompt", {.prompt = "a"}},
                 {"stop", {.prompt = Ids{1}, .stop = {"x"}}}},
                /*has_tokenizer=*/false);
  const FakeEngine engine(/*has_tokenizer=*/false);
  EXPECT_THAT(DetokenizeIds(Ids{1}, engine),
              FailsWith("--skip-tokenizer-init"));
  ASSERT_OK(Validate({.prompt = Ids{1}}, engine));
}

TEST(ValidatorTest, AcceptsValuesAtEachLimit) {
  const std::string longest_stop(kMaxStopStringBytes, 'x');
  ASSERT_OK(Validate({.prompt = Ids(kC - 1, kV - 1),
                      .temperature = 0,
                      .top_p = 1,
                      .top_k = 0,
                      .max_tokens = 1,
                      .stop = Stops(kMaxStopStrings, longest_stop),
                      .stop_token_ids = Ids(kMaxStopTokenIds, 0),
                      .logprobs = kMaxTopTokens},
                     FakeEngine()));
}

TEST(ValidatorTest, FillsGapsFromTheModel) {
  const FakeEngine engine;
  ASSERT_OK_AND_ASSIGN(const Request first, Validate({.prompt = "ab"}, engine));
  EXPECT_EQ(first.sampling.temperature, 0.5f);
  EXPECT_EQ(first.sampling.top_p, 0.75f);
  EXPECT_EQ(first.sampling.top_k, 40);
  EXPECT_EQ(first.max_tokens, kC - 2);
  EXPECT_EQ(first.logprobs, std::nullopt);
  ASSERT_OK_AND_ASSIGN(const Request again, Validate({.prompt = "ab"}, engine));
  EXPECT_NE(first.sampling.seed, again.sampling.seed);
}

TEST(ValidatorTest, TopKBeyondTheVocabularyAllowsEveryToken) {
  ASSERT_OK_AND_ASSIGN(
      const Request request,
      Validate({.prompt = "a", .top_k = kIntMax}, FakeEngine()));
  EXPECT_EQ(request.sampling.top_k, 0);
}

TEST(ValidatorTest, ParsesMarkersInAPrompt) {
  ASSERT_OK_AND_ASSIGN(const Request request,
                       Validate({.prompt = "a<|im_end|>b"}, FakeEngine()));
  EXPECT_THAT(request.prompt, ElementsAre('a', FakeEngine::kImEnd, 'b'));
}

TEST(ValidatorTest, LimitsTheIdsToDetokenize) {
  const FakeEngine engine;
  ASSERT_OK(DetokenizeIds(Ids(kMaxDetokenizeIds, 'a'), engine));
  EXPECT_THAT(DetokenizeIds(Ids(kMaxDetokenizeIds + 1, 'a'), engine),
              FailsWith("token_ids: has"));
}

TEST(ValidatorTest, TurnsRequestsAwayWhenTheQueueIsFull) {
  FakeEngine engine;
  engine.SetWaitingRequests(kMaxWaitingRequests - 1);
  ASSERT_OK(Validate({.prompt = "a"}, engine));
  engine.SetWaitingRequests(kMaxWaitingRequests);
  EXPECT_EQ(Validate({.prompt = "a"}, engine).status().code(),
            absl::StatusCode::kResourceExhausted);
}

}  // namespace
}  // namespace kdtree
