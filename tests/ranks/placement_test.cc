#include "engine/start/placement.h"

#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::AllOf;

// Its eight heads allow up to eight ranks.
EngineOptions Tiny(EngineOptions options = {}) {
  options.model = SourceDir() / "examples/tiny-kimi/target";
  options.draft_model = SourceDir() / "examples/tiny-kimi/draft";
  return options;
}

int Ranks(const EngineOptions& options, int gpus) {
  return ChooseRanks(Tiny(options), gpus).value_or(-1);
}

TEST(PlacementTest, TheDefaultIsTheMostThatTheModelAndTheGpusAllow) {
  EXPECT_EQ(Ranks({}, /*gpus=*/1), 1);
  EXPECT_EQ(Ranks({}, /*gpus=*/7), 4);
  EXPECT_EQ(Ranks({}, /*gpus=*/16), 8);
  EXPECT_EQ(Ranks({.nnodes = 2}, /*gpus=*/3), 4);
}

TEST(PlacementTest, WithoutAGpuForEachRankTheDefaultIsOneForEachMachine) {
  EXPECT_EQ(Ranks({}, /*gpus=*/0), 1);
  EXPECT_EQ(Ranks({.nnodes = 2}, /*gpus=*/0), 2);
  EXPECT_EQ(Ranks({.share_gpu = true}, /*gpus=*/4), 1);
  EXPECT_EQ(Ranks({.tensor_parallel_size = 8, .share_gpu = true}, 1), 8);
}

TEST(PlacementTest, ARefusalGivesTheCauseAndTheSizesThatWork) {
  for (const int size : {-2, 0, 3, 32}) {
    EXPECT_THAT(
        ChooseRanks(Tiny({.tensor_parallel_size = size}), 0),
        FailsWith("power of two, up to 16; sizes that work: 1, 2, 4, 8"));
  }
  EXPECT_THAT(ChooseRanks(Tiny({.tensor_parallel_size = 16}), 0),
              FailsWith("num_attention_heads is 8"));
  EXPECT_THAT(ChooseRanks(Tiny({.tensor_parallel_size = 4}), 3),
              FailsWith("need 4 GPUs and sees 3; sizes that work: 1, 2"));
  EXPECT_THAT(ChooseRanks(Tiny({.tensor_parallel_size = 1, .nnodes = 2}), 0),
              AllOf(FailsWith("--nnodes 2"), FailsWith("work: 2, 4, 8")));
  EXPECT_THAT(ChooseRanks(Tiny({.nnodes = 16}), 8), FailsWith("no size works"));
  EXPECT_THAT(ChooseRanks(Tiny({.share_gpu = true}), 0),
              FailsWith("--share-gpu needs"));
}

TEST(PlacementTest, K26TakesSixteenGpus) {
  SKIP_WITHOUT_CONFORMANCE_DATA();
  const EngineOptions options = {
      .model = ConformanceData() / "configs/Kimi-K2.6", .nnodes = 2};
  EXPECT_EQ(ChooseRanks(options, /*gpus=*/8).value_or(-1), 16);
}

}  // namespace
}  // namespace kdtree
