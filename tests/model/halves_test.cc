// A step that runs as two halves computes what it would in one piece.

#include "engine/step/halves.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "kernels/cpu/cpu_backend.h"
#include "tests/model/harness.h"

namespace kdtree {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

constexpr StepLimits kLimits = {.slots = 3,
                                .tree_budget = 7,
                                .tree_rows = 16,
                                .chunk_tokens = 700,
                                .pages_per_slot = 22};
constexpr int kShort = 40;
constexpr int kLong = 660;

// Slot 0 decodes. The other two have prompts that end in this step.
StepPlan MixedPlan(int vocab_size) {
  return {.resets = {{1, {kShort, 5}}, {2, {kLong, 6}}},
          .streams = {{.slot = 0, .budget = 7, .width = 2, .sampling = kGreedy},
                      {.slot = 1, .sampling = kGreedy},
                      {.slot = 2, .sampling = kGreedy}},
          .chunks = {{1, 0, kShort}, {2, 0, kLong}},
          .chunk_tokens = RandomTokens(kShort + kLong, vocab_size, 1)};
}

TEST(ArrangeChunksTest, TheEarlierPartOfAChunkLeads) {
  StepPlan plan = MixedPlan(1000);
  const Tokens before = plan.chunk_tokens;
  EXPECT_EQ(ArrangeChunks(plan, /*halve=*/true), 2);
  EXPECT_THAT(plan.chunks,
              ElementsAre(FieldsAre(2, 315, 345), FieldsAre(1, 0, kShort),
                          FieldsAre(2, 0, 315)));
  Tokens& tokens = plan.chunk_tokens;
  std::rotate(tokens.begin(), tokens.begin() + 345, tokens.end());
  EXPECT_EQ(tokens, before);
}

TEST(ArrangeChunksTest, ASmallStepStaysWholeWithItsLongestChunkLast) {
  StepPlan plan = {.chunks = {{0, 64, 500}, {1, 0, 12}},
                   .chunk_tokens = Tokens(512)};
  EXPECT_EQ(ArrangeChunks(plan, /*halve=*/true), 0);
  EXPECT_THAT(plan.chunks,
              ElementsAre(FieldsAre(1, 0, 12), FieldsAre(0, 64, 500)));
}

// At K2.6's shapes, 50 tokens of context are as much to send as a row's sums.
TEST(ArrangeChunksTest, OnlyCuttingAChunkOverADealtCacheCostsAGather) {
  const auto lost = [](std::vector<Chunk> chunks, int ranks) {
    return RowsLostToGather(
        {.chunks = std::move(chunks), .chunk_tokens = Tokens(2000)},
        {.width = kMlaCellDim, .share = {.ranks = ranks}}, /*hidden=*/7168);
  };
  EXPECT_EQ(lost({{0, 0, 2000}}, 8), 20);
  EXPECT_EQ(lost({{0, 0, 100}, {1, 99'100, 1900}}, 8), 2008);
  EXPECT_EQ(lost({{0, 99'000, 2000}}, 1), 0);
  EXPECT_EQ(lost({{0, 99'000, 1000}, {1, 99'000, 1000}}, 8), 0);
}

// Puts off every sum for as long as it is allowed to.
class LaggingCpu final : public cpu::CpuBackend {
 public:
  LaggingCpu() : CpuBackend(nullptr) {}

  bool PaysToLag(int /*rows*/) const override { return true; }

  void AllReduceAddNorm(const AddNormParams& params) override {
    if (!params.may_lag) return CpuBackend::AllReduceAddNorm(params);
    CatchUp();
    lagging_ = params;
    ++lagged_;
  }

  void CatchUp() override {
    if (lagging_) CpuBackend::AllReduceAddNorm(*lagging_);
    lagging_.reset();
  }

  int lagged() const { return lagged_; }

 private:
  std::optional<AddNormParams> lagging_;
  int lagged_ = 0;
};

// What the streams emitted, and both models' KV of the long prompt.
auto RunMixedStep(Backend& backend) {
  const TestModel model = TestModel::Tiny("deep");
  Harness harness(backend, model, {}, kLimits);
  harness.FillWorkspace(Harness::kPoison);
  harness.Prefill(0, RandomTokens(20, model.target.vocab_size, 2));
  Choices emitted;
  for (const Choices& run : harness.Step(MixedPlan(model.target.vocab_size)))
    emitted.insert(emitted.end(), run.begin(), run.end());
  return std::pair(ScoresOf(emitted), harness.ReadKv(2, {0, kLong + 1}));
}

TEST(HalvesTest, ChangeNoBitOnTheCpu) {
  LaggingCpu lagging;
  EXPECT_TRUE(RunMixedStep(lagging) == RunMixedStep(*MakeCpuBackend()));
  EXPECT_GT(lagging.lagged(), 0);
}

// The first tokens after two prompts. Their chunks run the last layer only if
// the drafter taps it.
auto FirstTokens(Backend& backend, bool taps_last_layer) {
  TestModel model = TestModel::Example();
  model.draft->target_layer_ids.back() = model.target.num_hidden_layers - 1;
  if (!taps_last_layer) model.draft.reset();
  Harness harness(backend, model, {}, kLimits);
  harness.FillWorkspace(Harness::kPoison);
  harness.FillPools(Harness::kPoison);
  StepPlan plan = MixedPlan(model.target.vocab_size);
  plan.streams.erase(plan.streams.begin());
  const std::vector<Choices> emitted = harness.Step(plan);
  return ScoresOf({emitted[0][0], emitted[1][0]});
}

TEST(HalvesTest, ChunksThatSkipTheLastLayerChangeNoBitOnTheCpu) {
  const auto want = FirstTokens(*MakeCpuBackend(), /*taps_last_layer=*/true);
  LaggingCpu lagging;
  EXPECT_EQ(FirstTokens(lagging, /*taps_last_layer=*/false), want);
  EXPECT_EQ(FirstTokens(*MakeCpuBackend(), /*taps_last_layer=*/false), want);
}

// Alone, the trees' rows take other kernels, which round differently.
TEST(CudaHalvesTest, ChunksThatSkipTheLastLayerChangeOnlyRounding) {
  if (!HasNvidiaDriver()) GTEST_SKIP() << "this machine has no NVIDIA driver";
  const auto want =
      FirstTokens(*OrDie(MakeCudaBackend()), /*taps_last_layer=*/true);
  const auto got =
      FirstTokens(*OrDie(MakeCudaBackend()), /*taps_last_layer=*/false);
  for (size_t i = 0; i < want.size(); ++i) {
    EXPECT_EQ(got[i].first, want[i].first);
    EXPECT_NEAR(got[i].second, want[i].second, 0.05);
  }
}

double RelativeError(const std::vector<std::byte>& got,
                     const std::vector<std::byte>& want) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < want.size() / sizeof(Bf16); ++i) {
    const double a = ToFloat(reinterpret_cast<const Bf16*>(got.data())[i]);
    const double b = ToFloat(reinterpret_cast<const Bf16*>(want.data())[i]);
    errors += (a - b) * (a - b);
    squares += b * b;
  }
  return std::sqrt(errors / squares);
}

// An op that did not wait for a sum would find other values if that is slow.
TEST(CudaHalvesTest, DoNotDependOnTheLinksSpeed) {
  if (!HasNvidiaDriver()) GTEST_SKIP() << "this machine has no NVIDIA driver";
  const auto run = [](double microseconds) {
    // Only PaysToLag asks about so many bytes.
    const auto link = [=](size_t bytes) {
      return bytes > 4 << 20 ? 1000 : microseconds;
    };
    const auto backend = OrDie(MakeCudaBackend({.simulated_link = link}));
    EXPECT_TRUE(backend->PaysToLag(kLong));
    return RunMixedStep(*backend);
  };
  const auto quick = run(0);
  const auto slow = run(2000);
  EXPECT_EQ(slow.first, quick.first);
  EXPECT_TRUE(slow.second == quick.second);
  // Rounding differs, and so for a few tokens does the choice of an expert.
  EXPECT_LT(RelativeError(quick.second,
                          RunMixedStep(*OrDie(MakeCudaBackend())).second),
            0.1);
}

}  // namespace
}  // namespace kdtree
