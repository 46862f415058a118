// `auto` on a device whose times are a formula: 8 GPUs on PCIe, running Kimi.

#include "engine/schedule/speculator.h"

#include <cmath>
#include <deque>
#include <functional>

#include "engine/schedule/warm_up.h"
#include "engine/step/buckets.h"
#include "kernels/cpu/backend.h"
#include "kernels/noise.h"
#include "kernels/tree.h"
#include "kernels/weigh.h"
#include "tests/bench/projection.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using Kind = Speculation::Kind;
using Quality = ScriptedDrafter::Quality;

constexpr int kVocabulary = 1000;
constexpr StepLimits kLimits = {.slots = 128,
                                .tree_budget = kAutoBudget,
                                .tree_rows = 2048,
                                .chunk_tokens = 8,
                                .pages_per_slot = 4096};

// Builds, prunes and walks trees as a rank does.
class FormulaRunner final : public StepRunner {
 public:
  void Launch(const StepPlan& plan) override {
    const auto count = static_cast<int32_t>(plan.streams.size());
    for (const CursorReset& reset : plan.resets)
      cursors_[reset.slot] = reset.cursor;
    Step& step = in_flight_.emplace_back();
    step.drafts.resize(count);
    std::vector<Candidates> candidates(count);
    const bool drafted = plan.Budgets() > 0;
    for (int s = 0; drafted && s < count; ++s)
      candidates[s] = drafter.Draft({});
    std::vector<Tree> trees(count);
    const Streams streams = {plan.streams.data(), &count, count};
    cpu_->BuildTrees({streams, cursors_.data(), candidates.data(),
                      kMaxTreeDepth, trees.data(), step.drafts.data()});
    cpu_->PruneTrees(
        {streams, step.drafts.data(), &plan.pruning, trees.data()});

    int live = 0;
    for (const Tree& tree : trees) {
      Acceptance acceptance;
      WalkTree(
          tree, [](int) { return 0; }, acceptance);
      step.result.emplace_back(zeros_, acceptance.commit_len);
      live += tree.actual;
    }
    EXPECT_LE(live, plan.TreeRows());
    const int rows = *std::ranges::lower_bound(buckets_, plan.TreeRows());
    most_rows = std::max(most_rows, rows);
    const double experts = 384 * (1 - std::pow(47.0 / 48, live));
    const double milliseconds = 4 + 0.11 * rows + expert_ms * experts +
                                1e-5 * live * cursors_[0].position +
                                (drafted ? 1 + 0.12 * count : 0);
    step.seconds = milliseconds / 1000;
    if (!drafted) step.drafts.clear();
  }

  absl::StatusOr<StepResult> Collect() override {
    collected_ = std::move(in_flight_.front());
    in_flight_.pop_front();
    return collected_.result;
  }
  double step_seconds() const override { return collected_.seconds; }
  std::span<const DraftRecord> drafts() const override {
    return collected_.drafts;
  }

  ScriptedDrafter drafter = {Quality::kStrong, kVocabulary};
  double expert_ms = 0.1;
  int most_rows = 0;

 private:
  struct Step {
    StepResult result;
    std::vector<DraftRecord> drafts;
    double seconds = 0;
  };

  const std::unique_ptr<Backend> cpu_ = MakeCpuBackend();
  const std::vector<int> buckets_ = Buckets(kLimits.tree_rows);
  const Choice zeros_[kBlockSize] = {};  // The model always says token 0.
  std::array<Cursor, kLimits.slots> cursors_;
  std::deque<Step> in_flight_;
  Step collected_;
};

class SpeculatorTest : public testing::Test {
 protected:
  Speculator Auto() {
    StepLimits limits = kLimits;
    limits.tree_rows = TreeRows({Kind::kAuto}, limits.slots);
    limits.pages_per_slot = 256;
    const CostTable table =
        MeasureCosts({runner_, limits, 1, kVocabulary}).value();
    runner_.most_rows = 0;
    return {limits, {.costs = StepCosts(table)}};
  }

  Projection Run(Speculator& speculator, Quality quality, ProjectionLoad load) {
    runner_.drafter = {quality, kVocabulary};
    load.vocab_size = kVocabulary;
    return Project(runner_, kLimits, speculator, load).value();
  }

  double Fixed(Speculation speculation, Quality quality, ProjectionLoad load) {
    Speculator speculator(kLimits, {});
    load.speculation = speculation;
    return Run(speculator, quality, load).tokens_per_second;
  }

  FormulaRunner runner_;
};

constexpr ProjectionLoad kAlone = {
    .speculation = {Kind::kAuto}, .streams = 1, .steps = 1000};

TEST_F(SpeculatorTest, TheScriptedDraftersGiveTheirPublishedChains) {
  for (const auto& [quality, published] :
       {std::pair(Quality::kStrong, 4.73), {Quality::kWeak, 2.7}}) {
    ScriptedDrafter drafter(quality, kVocabulary);
    double tokens = 0;
    for (int pass = 0; pass < 5000; ++pass) {
      const Candidates candidates = drafter.Draft({});
      ++tokens;
      for (int d = 0; d < kMaxTreeDepth && candidates.at[d][0].token == 0; ++d)
        ++tokens;
    }
    EXPECT_NEAR(tokens / 5000, published, 0.1);
  }
}

TEST_F(SpeculatorTest, AutoKeepsUpWithTheBestFixedWay) {
  for (const Quality quality : {Quality::kStrong, Quality::kWeak}) {
    for (const int streams : {1, 8, 32, 128}) {
      const ProjectionLoad load = {.speculation = {Kind::kAuto},
                                   .streams = streams,
                                   .steps = std::max(2400 / streams, 24)};
      Speculator speculator = Auto();
      const double rate = Run(speculator, quality, load).tokens_per_second;
      EXPECT_EQ(runner_.most_rows > kSameBitsRows, streams == 128);
      for (const Speculation fixed : {Speculation{},
                                      {Kind::kChain},
                                      {Kind::kTree, 7},
                                      {Kind::kTree, 16}}) {
        EXPECT_GT(rate, 0.97 * Fixed(fixed, quality, load))
            << streams << " streams, drafter " << static_cast<int>(quality)
            << ", budget " << TreeBudget(fixed);
      }
    }
  }
}

TEST_F(SpeculatorTest, PausesWhileTheDrafterIsWrongAndThenResumes) {
  Speculator speculator = Auto();
  const double off = Fixed({}, Quality::kWrong, kAlone);
  Run(speculator, Quality::kWrong, kAlone);
  const Projection paused = Run(speculator, Quality::kWrong, kAlone);
  EXPECT_GT(paused.tokens_per_second, 0.99 * off);
  EXPECT_LT(paused.drafted_share, 0.05);
  EXPECT_GT(Run(speculator, Quality::kStrong, kAlone).drafted_share, 0.1);
  EXPECT_EQ(Run(speculator, Quality::kStrong, kAlone).drafted_share, 1);
}

TEST_F(SpeculatorTest, TreesShrinkAtALongContext) {
  Speculator speculator = Auto();
  ProjectionLoad far = kAlone;
  far.context = 130000;
  const double rows = Run(speculator, Quality::kStrong, far).rows_per_stream;
  Speculator other = Auto();
  EXPECT_LT(rows, 0.9 * Run(other, Quality::kStrong, kAlone).rows_per_stream);
}

// Rows cost twenty times what was measured.
TEST_F(SpeculatorTest, AWrongTableIsCorrectedWhileServing) {
  runner_.expert_ms = 0;
  Speculator misled = Auto();
  runner_.expert_ms = 0.3;
  Run(misled, Quality::kWeak, kAlone);
  EXPECT_GT(runner_.most_rows, 8);
  const double rate = Run(misled, Quality::kWeak, kAlone).tokens_per_second;
  for (const int budget : {0, 1, 2, 3, 5, 7}) {
    EXPECT_GT(rate, 0.97 * Fixed({Kind::kTree, budget}, Quality::kWeak, kAlone))
        << budget;
  }
}

// Every node is accepted, so 512 rows give twice the tokens of 256.
TEST(BudgetTest, TheSameBitsAreGivenUpOnlyForOverFivePercent) {
  NodeOdds sure;
  sure.fill(1);
  const auto largest = [&](double seconds_of_512) {
    CostTable table;
    table.plain.Set(64, 1);
    table.draft.Set(64, 0);
    table.node.Set(64, 0);
    table.verify.Set(256, 1);
    table.verify.Set(512, seconds_of_512);
    return RateBuckets(std::array{128, 256, 512}, {.streams = 64}, /*trees=*/64,
                       {sure}, StepCosts(table))
        .back()
        .rows;
  };
  EXPECT_EQ(largest(2 / 1.04), 256);
  EXPECT_EQ(largest(2 / 1.06), 512);
}

// Teaches a first depth whose logprobs fall by 0.3, and whose token is in the
// pool three times in four. There, `score(logprob, noise)` chooses it,
// with so much `luck` that the drafter does not share.
Calibrator Taught(const std::function<float(float, float)>& score, float luck) {
  Calibrator calibrator;
  DraftRecord draft = {};
  for (int t = 0; t < kPoolSize; ++t) draft.pool[0][t] = {t, -0.3F * t};
  for (; draft.position < 20000; ++draft.position) {
    const ScoredToken best =
        std::ranges::max(draft.pool[0], {}, [&](ScoredToken each) {
          const int position = draft.position + 1;
          return score(each.logprob, Gumbel(0, position, each.token)) +
                 luck * Gumbel(1, position, each.token);
        });
    const Choice choice = {draft.position % 4 == 0 ? ScoredToken{-1} : best};
    calibrator.Learn(Sampling{}, draft, {&choice, 1});
  }
  return calibrator;
}

// What the first depth's score gains from a unit of noise.
float NoiseGainAt(float logprob, const Stream& stream) {
  const Evidence evidence = Evidence::For({0, logprob}, 0, stream.sampling);
  const Calibration& gains = stream.calibration[0];
  return (evidence.Score(gains) - gains.logprob_gain * logprob) /
         evidence.noise;
}

TEST(CalibratorTest, LearnsThatNoiseCountsForMoreInTheTail) {
  Stream stream;
  Taught([](float logprob,
            float noise) { return logprob + (0.5F - logprob / 8) * noise; },
         /*luck=*/1)
      .Calibrate(stream);
  EXPECT_NEAR(stream.calibration[0].logprob_gain, 1, 0.1);
  EXPECT_NEAR(NoiseGainAt(0, stream), 0.5, 0.1);
  EXPECT_NEAR(NoiseGainAt(-4, stream), 1, 0.1);
}

// The model's logits are twice the drafter's. Shared noise then settles the
// choice, so the gains keep rising, in the ratio of 2 to 1.
TEST(CalibratorTest, LearnsTheRatioOfTheGainsAndTheCoverage) {
  const Calibrator calibrator =
      Taught([](float logprob, float noise) { return 2 * logprob + noise; },
             /*luck=*/0);
  Stream stream;
  calibrator.Calibrate(stream);
  const float noise_gain = NoiseGainAt(-0.6F, stream);
  EXPECT_GT(noise_gain, 2);
  EXPECT_NEAR(stream.calibration[0].logprob_gain / noise_gain, 2, 0.3);
  EXPECT_NEAR(stream.calibration[0].coverage, 0.75, 0.02);
  EXPECT_EQ(stream.calibration[1].logprob_gain, 1) << "another depth";
  stream.sampling.temperature = 0;
  calibrator.Calibrate(stream);
  EXPECT_EQ(stream.calibration[0].logprob_gain, 1) << "another band";
  EXPECT_EQ(stream.calibration[0].noise_gain, 0);
}

}  // namespace
}  // namespace kdtree
