#include "client/load/workload.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/testing.h"

namespace kdtree::load {
namespace {

using ::testing::ElementsAre;

constexpr char kShareGpt[] = R"([
  {"id": "a", "conversations": [
    {"from": "system", "value": "Be {brief"},
    {"from": "human", "value": "one"}, {"from": "gpt", "value": "1"},
    {"from": "human", "value": "two"}, {"from": "human", "value": "three"}]},
  {"id": "b", "conversations": []},
  {"id": "c", "conversations": [
    {"from": "gpt", "value": "cut"}, {"from": "human", "value": "\"}"}]}
]
)";

constexpr char kJsonLines[] = R"({"prompt": "def f():\n", "max_tokens": 9}
{"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}, {"role": "assistant", "content": "a"}]}
)";

// Each conversation of the file as "KIND MAX_TOKENS HISTORY TOOLS> TURNS".
absl::StatusOr<std::vector<std::string>> Read(const std::string& name,
                                              const std::string& bytes,
                                              WorkloadOptions options = {}) {
  const ScratchDir folder;
  folder.Write(name, bytes);
  options.prompt_file = folder.path() / name;
  ASSIGN_OR_RETURN(const Run run, PlanRun(options));
  std::vector<std::string> read;
  for (const Conversation& one : run.workload().conversations()) {
    std::string& line = read.emplace_back(
        absl::StrCat(one.chat() ? "chat " : "plain ", one.max_tokens(), " "));
    for (const v1::ChatMessage& message : one.history()) {
      absl::StrAppend(&line, message.role(), ":", message.content());
    }
    for (const v1::Tool& tool : one.tools()) {
      absl::StrAppend(&line, tool.name(), tool.parameters());
    }
    absl::StrAppend(&line, "> ", absl::StrJoin(one.turns(), "|"));
  }
  return read;
}

TEST(PromptFileTest, ReadsEachFormat) {
  EXPECT_THAT(*Read("p.txt", "héllo\n  indented \n"),
              ElementsAre("plain 256 > héllo", "plain 256 >   indented "));
  EXPECT_THAT(*Read("p.TXT", "a", {.chat = true, .max_tokens = 3}),
              ElementsAre("chat 3 > a"));
  EXPECT_THAT(*Read("p.jsonl", kJsonLines),
              ElementsAre("plain 9 > def f():\n", "chat 256 system:s> u"));
  EXPECT_THAT(
      *Read("p.json", R"({"messages": [{"role": "user", "content": "u"}],
      "tools": [{"function": {"name": "f", "parameters": {"type": "object"}}}]})"),
      ElementsAre(R"(chat 256 f{"type":"object"}> u)"));
  EXPECT_THAT(
      *Read("p.json", kShareGpt, {.turns = 2}),
      ElementsAre("chat 256 system:Be {brief> one|two", "chat 256 > \"}"));
}

TEST(PromptFileTest, LineEndsByteOrderMarksAndBlankLinesChangeNothing) {
  for (const auto& [name, clean] : {std::pair("p.txt", "one\ntwo\n"),
                                    {"p.jsonl", kJsonLines},
                                    {"p.json", kShareGpt}}) {
    ASSERT_OK_AND_ASSIGN(const auto expected, Read(name, clean));
    for (const char* start : {"", "\xEF\xBB\xBF", "\xEF\xBB\xBF\r\n"}) {
      for (const char* end : {"\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n"}) {
        const std::string saved =
            start + absl::StrReplaceAll(clean, {{"\n", end}});
        ASSERT_OK_AND_ASSIGN(const auto read, Read(name, saved));
        EXPECT_EQ(read, expected) << saved;
      }
    }
  }
}

TEST(PromptFileTest, AMistakeIsNamedWithItsLine) {
  const struct {
    const char* name;
    std::string bytes;
    const char* error;
  } cases[] = {
      {"p.csv", "a", "must end in .txt"},
      {"p.txt", "", "holds no prompt"},
      {"p.json", "[]", "holds no prompt"},
      {"p.txt", "a\ncaf\xE9\n", "line 2: this is not UTF-8"},
      {"p.txt", {"a\0b\0", 4}, "line 1: this is not UTF-8"},
      {"p.jsonl", {"\xFF\xFE{\0}\0", 6}, "line 1: this is not UTF-8"},
      {"p.jsonl", "{\"prompt\": \"a\"}\n\n{\"prompt\": ", "line 3: the entry"},
      {"p.jsonl", "plain words", "line 1: expected a JSON object"},
      {"p.jsonl", R"({"text": "a"})", "expected \"prompt\""},
      {"p.jsonl", R"({"prompt": "a", "max_tokens": "9"})", "max_tokens"},
      {"p.jsonl", R"({"messages": [{"role": "user"}]})", "a message must"},
      {"p.jsonl", R"({"messages": []})", "no message has the role"},
      {"p.jsonl", R"({"messages": [], "tools": [{"name": "f"}]})",
       "a tool must"},
      {"p.json", R"([{"conversations": [7]}])", "a turn must"},
      {"p.json", R"([{"conversations": [{"from": "Human", "value": "a"}]}])",
       "not \"Human\""},
      {"p.jsonl", R"({"prompt": ""})", "the prompt is empty"},
      {"p.json", R"([{"prompt": "a"},)", "ends inside its array"},
      {"p.json", R"([{"prompt": "a"}] [])", "more after the array"},
      {"p.jsonl", "{\"a\":" + std::string(1000, '['), "nested more than"},
      {"p.txt", std::string(33 << 20, 'a'), "over the limit"},
  };
  for (const auto& [name, bytes, error] : cases) {
    EXPECT_THAT(Read(name, bytes), FailsWith(error));
  }
  EXPECT_THAT(Read("p.txt", "a", {.turns = 2}), FailsWith("--turns needs"));
}

TEST(PromptFileTest, ReadsNoMoreThanTheRunNeeds) {
  ASSERT_OK_AND_ASSIGN(
      const auto read,
      Read("p.json", R"([{"prompt": "a"}, broken)", {.conversations = 1}));
  EXPECT_THAT(read, ElementsAre("plain 256 > a"));
}

TEST(PlanTest, SyntheticConversationsShareOnlyTheirPrefixes) {
  ASSERT_OK_AND_ASSIGN(
      const load::Run run,
      PlanRun({.turns = 3, .prefix_tokens = 50, .prefixes = 2}));
  const auto& all = run.workload().conversations();
  EXPECT_TRUE(run.workload().ignore_eos());
  EXPECT_EQ(all[0].history(0).content(), all[2].history(0).content());
  EXPECT_NE(all[0].history(0).content(), all[1].history(0).content());
  EXPECT_NE(all[0].turns(0), all[2].turns(0));
  EXPECT_EQ(std::ranges::count(all[0].turns(2), ' '), 512);
}

TEST(PlanTest, ArrivalsArePoisson) {
  constexpr int kCount = 10'000;
  ASSERT_OK_AND_ASSIGN(
      const load::Run run,
      PlanRun({.prompt_tokens = 1, .rates = {50}, .conversations = kCount}));
  const auto& arrivals = run.levels(0).load().arrivals_s();
  EXPECT_NEAR(kCount / arrivals[kCount - 1], 50, 2);
  int over_the_mean = 0;
  for (int i = 1; i < kCount; ++i) {
    over_the_mean += arrivals[i] - arrivals[i - 1] > 1.0 / 50;
  }
  EXPECT_NEAR(1.0 * over_the_mean / kCount, 0.368, 0.02);  // 1/e.
}

TEST(PlanTest, RefusesWhatCannotBeRun) {
  EXPECT_THAT(PlanRun({.concurrencies = {8}, .conversations = 4}),
              FailsWith("cannot reach"));
  EXPECT_THAT(PlanRun({.prompt_tokens = 1'000'000, .conversations = 1000}),
              FailsWith("pass the limit"));
}

}  // namespace
}  // namespace kdtree::load
