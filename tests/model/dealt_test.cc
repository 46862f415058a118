// Whole steps with the latent cache dealt out, on ranks that are threads.

#include <cmath>
#include <string_view>
#include <tuple>

#include "tests/kernels/cpu_ranks.h"
#include "tests/kernels/gpu_ranks.h"
#include "tests/model/harness.h"

namespace kdtree {
namespace {

constexpr StepLimits kLimits = {.slots = 3,
                                .tree_budget = 7,
                                .tree_rows = 8,
                                .chunk_tokens = 300,
                                .pages_per_slot = 12};
constexpr int kPromptPages = 9;
constexpr int kSteps = 12;

// One prompt, continued in three ways.
struct Answers {
  Choices plain;
  Choices speculated;
  Choices restored;  // Speculated, after its pages were in host memory.
};

Answers Continue(Backend& backend, Shard shard, KvFormat format, bool dealt) {
  TestModel model = TestModel::Example();
  // A row takes every expert. A choice among them can turn on a difference far
  // below FP8's rounding, and then moves log-probabilities by tenths.
  model.target.num_experts_per_tok = model.target.n_routed_experts;
  model.kv_format = format;
  model.deals_kv = dealt;
  // Threads that share a GPU must do without cuBLAS, whose first call waits for
  // every kernel, another rank's too. The warm-up runs the largest step.
  StepLimits limits = kLimits;
  if (backend.has_graphs())
    limits.chunk_tokens = kSameBitsRows - limits.tree_rows;
  Harness harness(backend, model, shard, limits);
  OrDie(backend.AwaitPeers());
  OrDie(harness.rank().AddHostTier(kPromptPages));
  harness.FillPools(Harness::kPoison);
  OrDie(backend.AwaitPeers());

  // What repeats is easy to draft. The model copies this, which is a token a
  // byte, and prefers each token to any other by over 0.3.
  const std::string_view phrase = "(1,2,3),\n";
  Tokens prompt;
  for (int i = 0; i <= kPromptPages * kPageTokens; ++i)
    prompt.push_back(phrase[i % phrase.size()]);
  harness.Prefill(0, prompt, limits.chunk_tokens);
  harness.Prefill(1, prompt, limits.chunk_tokens);
  StepPlan copy = {
      .resets = {{2, {kPromptPages * kPageTokens, prompt.back()}}}};
  for (int index = 0; index < kPromptPages; ++index) {
    copy.saves.push_back({harness.Page(1, index), index});
    copy.restores.push_back({harness.Page(2, index), index});
  }
  harness.Step(copy);

  const auto decode = [&](int slot, int budget, int steps) {
    return harness.Decode({{.slot = slot,
                            .budget = budget,
                            .width = budget,
                            .sampling = kGreedy}},
                          steps)[0];
  };
  Answers answers = {.speculated = decode(1, kLimits.tree_budget, kSteps),
                     .restored = decode(2, kLimits.tree_budget, kSteps)};
  answers.plain = decode(0, 0, static_cast<int>(answers.speculated.size()));
  OrDie(backend.AwaitPeers());
  return answers;
}

class DealtTest
    : public testing::TestWithParam<std::tuple<Device, int, KvFormat>> {
 protected:
  static bool on_gpu() { return std::get<Device>(GetParam()) == Device::kCuda; }

  static Answers OnRanks(bool dealt) {
    Answers leaders;
    const auto run = [&](Backend& backend, Shard shard) {
      const Answers own =
          Continue(backend, shard, std::get<KvFormat>(GetParam()), dealt);
      if (shard.rank == 0) leaders = own;
    };
    const int ranks = std::get<int>(GetParam());
    if (on_gpu()) {
      OnGpuRanks(ranks, [&](Backend& backend, Rendezvous& others) {
        run(backend, {others.rank(), ranks});
      });
    } else {
      OnCpuRanks(ranks, run);
    }
    return leaders;
  }
};

auto Cases(Device device, int most_ranks) {
  return testing::Values(std::tuple(device, 2, KvFormat::kReal),
                         std::tuple(device, most_ranks, KvFormat::kFp8));
}

INSTANTIATE_TEST_SUITE_P(Cpu, DealtTest, Cases(Device::kCpu, 8));
INSTANTIATE_TEST_SUITE_P(Cuda, DealtTest, Cases(Device::kCuda, 2));

TEST_P(DealtTest, Scenario3_5_TreesAndTheHostTierChangeNoBit) {
  if (on_gpu()) {
    SKIP_WITHOUT_GPU();
  }
  const Answers dealt = OnRanks(/*dealt=*/true);
  EXPECT_GT(dealt.speculated.size(), kSteps + 2) << "too few drafts were right";
  EXPECT_EQ(ScoresOf(dealt.speculated), ScoresOf(dealt.plain));
  EXPECT_EQ(ScoresOf(dealt.restored), ScoresOf(dealt.plain));
  const Answers undealt = OnRanks(/*dealt=*/false);
  EXPECT_EQ(ScoresOf(undealt.restored), ScoresOf(undealt.plain));
  // As many tokens in as many steps: the acceptance is the same too.
  const Choices& whole = undealt.speculated;
  ASSERT_EQ(TokensOf(dealt.speculated), TokensOf(whole));
  // Sums in another order turn some of FP8's codes, each by a whole step.
  float error = 0;
  for (size_t i = 0; i < whole.size(); ++i) {
    error +=
        std::abs(dealt.speculated[i].chosen.logprob - whole[i].chosen.logprob);
  }
  const bool fp8 = std::get<KvFormat>(GetParam()) == KvFormat::kFp8;
  EXPECT_LT(error / whole.size(), fp8 ? 0.04 : 0.01);
}

}  // namespace
}  // namespace kdtree
