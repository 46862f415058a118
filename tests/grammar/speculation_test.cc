// The whole engine on tiny-kimi, with a scripted drafter.

#include "engine/grammar/compiler.h"
#include "engine/grammar/guide.h"
#include "engine/start/start.h"
#include "engine/text/chat_template.h"
#include "kernels/cpu/backend.h"
#include "tests/schedule/recorder.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

Answer Generate(Engine& engine, const Request& request) {
  const auto recorder = std::make_shared<Recorder>();
  engine.Submit(request, recorder);
  return recorder->Wait();
}

TEST(ConstrainedSpeculationTest, Scenario1_6_TheGrammarStartsInsideARun) {
  std::vector<int32_t> script;  // By position.
  const auto follow_script = [&](const Rank::Draft& draft) {
    const size_t root = draft.cursors[draft.streams.items[0].slot].position;
    for (int depth = 1; depth <= kMaxTreeDepth; ++depth) {
      if (root + depth >= script.size()) break;
      draft.candidates[0].at[depth - 1][0].token = script[root + depth];
    }
  };
  const std::filesystem::path tiny = SourceDir() / "examples/tiny-kimi";
  ASSERT_OK_AND_ASSIGN(
      const auto engine,
      StartEngineOn(MakeCpuBackend(),
                    {.model = tiny / "target",
                     .draft_model = tiny / "draft",
                     .device = DeviceKind::kCpu,
                     .speculation = Speculation{Speculation::Kind::kChain},
                     .max_model_len = 128,
                     .max_num_seqs = 1},
                    Shard{}, follow_script));
  ASSERT_OK_AND_ASSIGN(
      const ChatPrompt prompt,
      RenderChat({.messages = {{.role = "user", .content = "Hello"}}},
                 *engine->info().chat_format, *engine->tokenizer()));
  Request request = {.prompt = prompt.tokens,
                     .sampling = {.temperature = 0},
                     .max_tokens = 100,
                     .disable_speculation = true,
                     .reply = prompt.reply};

  // The drafter proposes what the model says when it is free.
  const Answer free = Generate(*engine, request);
  ASSERT_THAT(free.joined.text, testing::StartsWith("Hello!"));
  script = prompt.tokens;
  std::ranges::copy(free.joined.token_ids, std::back_inserter(script));
  script[prompt.tokens.size() + 3] =
      0;  // Or a full run would end at the marker.

  GrammarCompiler& compiler = *engine->grammars();
  ASSERT_OK_AND_ASSIGN(
      const GrammarPtr grammar,
      compiler.Compile({.text = R"({"enum": [{"a": 1}, {"a": 2}]})"}));
  request.constraint = std::make_shared<Constraint>(
      Constraint{.tokens = compiler.tokens(),
                 .reasoning = Constraint::Reasoning::kBegun,
                 .answer = grammar});
  const Answer baseline = Generate(*engine, request);
  request.disable_speculation = false;
  const Answer drafted = Generate(*engine, request);
  ASSERT_OK(drafted.error);
  EXPECT_THAT(drafted.joined.text, testing::AnyOf(R"({"a":1})", R"({"a":2})"));
  EXPECT_EQ(drafted.joined.token_ids, baseline.joined.token_ids);

  // One run has reasoning, its end, and then JSON where the draft had prose.
  const std::vector<int32_t>& ids = drafted.joined.token_ids;
  const auto end =
      std::ranges::find(ids, compiler.tokens()->think_end) - ids.begin();
  EXPECT_TRUE(std::equal(ids.begin(), ids.begin() + end + 1,
                         free.joined.token_ids.begin()));
  int first = 0;
  auto run = drafted.runs.begin();
  while (first + *run <= end) first += *run++;
  EXPECT_LT(first, end);
  EXPECT_EQ(first + *run, end + 2);
}

}  // namespace
}  // namespace kdtree
