#include "engine/start/start.h"

#include "engine/start/placement.h"
#include "engine/text/tokenizer.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/schedule/recorder.h"
#include "tests/testing.h"
#include "tests/text/small_vocabulary.h"

namespace kdtree {
namespace {

using ::testing::AllOf;
using Kind = Speculation::Kind;

std::filesystem::path TinyKimi() { return SourceDir() / "examples/tiny-kimi"; }

// The example's shapes, with random weights.
EngineOptions Tiny() {
  return {.model = TinyKimi() / "target",
          .draft_model = TinyKimi() / "draft",
          .load_format = LoadFormat::kDummy,
          .device = DeviceKind::kCpu,
          .max_num_seqs = 4,
          .max_num_batched_tokens = 16};
}

// Answers that are generated together, each with its own seed. The penalties
// favour a token that is in the output, so they tell it from the prompt.
std::vector<std::vector<int32_t>> Generate(Engine& engine, int requests,
                                           int max_tokens) {
  std::vector<std::shared_ptr<Recorder>> recorders(requests);
  for (int i = 0; i < requests; ++i) {
    recorders[i] = std::make_shared<Recorder>();
    engine.Submit({.prompt = std::vector<int32_t>(20, 100 + i),
                   .sampling = {.seed = static_cast<uint64_t>(i),
                                .frequency_penalty = -0.5F,
                                .presence_penalty = -2,
                                .repetition_penalty = 1.5F},
                   .max_tokens = max_tokens,
                   .ignore_eos = true},
                  recorders[i]);
  }
  std::vector<std::vector<int32_t>> answers;
  for (const auto& recorder : recorders) {
    answers.push_back(recorder->Wait().joined.token_ids);
    EXPECT_EQ(answers.back().size(), max_tokens);
  }
  return answers;
}

TEST(StartTest, DefaultsFollowTheModel) {
  ASSERT_OK_AND_ASSIGN(const auto engine, Engine::Start(Tiny()));
  const ModelInfo& info = engine->info();
  EXPECT_EQ(info.device, "cpu");
  EXPECT_EQ(info.vocab_size, engine->tokenizer()->size());
  EXPECT_EQ(info.max_model_len, 4096);
  EXPECT_EQ(info.kv_cache_tokens, 4 * 4096);
  EXPECT_EQ(engine->load().free_kv_tokens, info.kv_cache_tokens);
  EXPECT_EQ(info.speculation.kind, Kind::kAuto);
}

// Both answers fill the context, and the smaller pool holds only one.
TEST(StartTest, Scenario3_4_TreesAndPreemptionChangeNoToken) {
  EngineOptions options = Tiny();
  options.max_model_len = 96;
  options.speculation = {.kind = Kind::kOff};
  ASSERT_OK_AND_ASSIGN(const auto plain, Engine::Start(options));
  options.speculation = {.kind = Kind::kTree, .tree_budget = 2};
  options.kv_cache_tokens = 96;
  ASSERT_OK_AND_ASSIGN(const auto tight, Engine::Start(options));
  EXPECT_EQ(Generate(*tight, 2, 76), Generate(*plain, 2, 76));
}

TEST(StartTest, TakesABackEndAndADraftHook) {
  int drafts = 0;
  ASSERT_OK_AND_ASSIGN(auto engine,
                       StartEngineOn(MakeCpuBackend(), Tiny(), Shard{},
                                     [&](const Rank::Draft&) { ++drafts; }));
  Generate(*engine, 1, 3);
  engine.reset();
  EXPECT_GT(drafts, 0);
}

TEST(StartTest, AutoTakesTheCpuOnlyWithoutADriver) {
  Peers alone(Shard{});
  const auto backend = MakeBackend({.device = DeviceKind::kAuto}, alone);
  EXPECT_EQ(backend.ok() && (*backend)->name() == "cpu", !HasNvidiaDriver());
}

TEST(StartTest, SpeculationNeedsADrafter) {
  EngineOptions options = Tiny();
  options.draft_model.clear();
  ASSERT_OK_AND_ASSIGN(const auto engine, Engine::Start(options));
  EXPECT_EQ(engine->info().speculation.kind, Kind::kOff);
  options.speculation = {.kind = Kind::kChain};
  EXPECT_THAT(Engine::Start(options), FailsWith("--draft-model"));
}

TEST(StartTest, AnUnusedDrafterIsStillChecked) {
  const ScratchDir empty;
  EngineOptions options = Tiny();
  options.draft_model = empty.path();
  options.speculation = {.kind = Kind::kOff};
  EXPECT_THAT(Engine::Start(options),
              FailsWith((empty.path() / "config.json").string()));
}

TEST(StartTest, NamesAMissingOrUnfitTokenizerAndMissingWeights) {
  const ScratchDir dir;
  EngineOptions options = Tiny();
  std::filesystem::copy(options.model / "config.json", dir.path());
  options.model = dir.path();
  EXPECT_THAT(
      Engine::Start(options),
      AllOf(FailsWith("tiktoken.model"), FailsWith("--skip-tokenizer-init")));

  std::vector<std::string> words(2000);
  for (size_t i = 0; i < words.size(); ++i) words[i] = absl::StrCat("w", i);
  dir.Write("tiktoken.model", RankFile(words));
  dir.Write("tokenizer_config.json", R"({"added_tokens_decoder": {}})");
  EXPECT_THAT(Engine::Start(options),
              AllOf(FailsWith("2512 tokens"), FailsWith("vocab_size is 2048")));

  options.skip_tokenizer_init = true;
  ASSERT_OK_AND_ASSIGN(const auto engine, Engine::Start(options));
  EXPECT_EQ(engine->tokenizer(), nullptr);

  options.load_format = LoadFormat::kAuto;
  EXPECT_THAT(Engine::Start(options), FailsWith("model.safetensors"));
}

TEST(StartTest, RefusesSizesPastTheLimits) {
  EngineOptions options = Tiny();
  options.kv_cache_tokens = int64_t{1} << 30;
  EXPECT_THAT(Engine::Start(options), FailsWith("lower --kv-cache-tokens"));
  options.max_num_batched_tokens = INT32_MAX;
  EXPECT_THAT(Engine::Start(options), FailsWith("--max-num-batched-tokens is"));
  options.max_num_seqs = INT32_MAX;
  EXPECT_THAT(Engine::Start(options), FailsWith("--max-num-seqs is"));
}

}  // namespace
}  // namespace kdtree
