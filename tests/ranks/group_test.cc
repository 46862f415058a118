#include "engine/step/group.h"

#include <atomic>
#include <latch>

#include "engine/start/agreement.h"
#include "engine/start/start.h"
#include "engine/step/host_collective.h"
#include "kernels/cpu/backend.h"
#include "tests/schedule/recorder.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::Each;
using namespace std::chrono_literals;

constexpr int kRanks = 4;
constexpr int kOddRank = 2;
constexpr int kTokensPerRank = 2048 / kRanks;

// What the CPU back end gathers.
struct Logit {
  int32_t token;
  float value;
};

// What the odd rank does wrong, once the engine has started.
struct Faults {
  std::function<void(float*)> before_sum = [](float*) {};
  std::function<void(float*)> after_sum = [](float*) {};
  std::function<void(Logit*)> own_logits = [](Logit*) {};
  std::function<void(Logit*)> all_logits = [](Logit*) {};
};

class FaultyCollective final : public Collective {
 public:
  FaultyCollective(Peers& peers, const Faults& faults,
                   const std::atomic<bool>& armed)
      : sound_(MakeHostCollective(peers)), faults_(faults), armed_(armed) {}

  int ranks() const override { return sound_->ranks(); }

  void AllReduce(float* values, size_t count) override {
    if (armed_) faults_.before_sum(values);
    sound_->AllReduce(values, count);
    if (armed_) faults_.after_sum(values);
  }

  void AllGather(const void* mine, void* all, size_t bytes) override {
    const auto* first = static_cast<const Logit*>(mine);
    std::vector<Logit> logits(first, first + bytes / sizeof(Logit));
    if (armed_) faults_.own_logits(logits.data());
    sound_->AllGather(logits.data(), all, bytes);
    if (armed_) faults_.all_logits(static_cast<Logit*>(all));
  }

 private:
  const std::unique_ptr<Collective> sound_;
  const Faults& faults_;
  const std::atomic<bool>& armed_;
};

class GroupTest : public testing::Test {
 protected:
  void Start() {
    const auto peers = StartThreadRanks(kRanks, [this](Peers& own) {
      const auto backend = MakeCpuBackend(
          own.rank() == kOddRank
              ? std::make_unique<FaultyCollective>(own, faults_, armed_)
              : MakeHostCollective(own));
      FollowOn(*backend, options_, own).IgnoreError();
    });
    ASSERT_OK_AND_ASSIGN(
        engine_, StartEngineOn(MakeCpuBackend(MakeHostCollective(*peers)),
                               options_, peers->shard(), nullptr, peers));
    armed_ = true;
  }

  auto Generate() {
    const auto recorder = std::make_shared<Recorder>();
    engine_->Submit({.prompt = {5, 6, 7},
                     .sampling = {.temperature = 0},
                     .max_tokens = 6,
                     .ignore_eos = true},
                    recorder);
    return recorder->Wait();
  }

  EngineOptions options_ = {
      .model = SourceDir() / "examples/tiny-kimi/target",
      .draft_model = SourceDir() / "examples/tiny-kimi/draft",
      .device = DeviceKind::kCpu,
      .speculation = Speculation{.kind = Speculation::Kind::kChain},
      .max_model_len = 64,
      .max_num_seqs = 2,
      .max_num_batched_tokens = 16};
  Faults faults_;
  std::atomic<bool> armed_ = false;
  std::latch release_{1};
  std::unique_ptr<Engine> engine_;
};

TEST_F(GroupTest, Scenario5_3_AllRanksDecideFromTheSameLogits) {
  faults_.own_logits = [](Logit* logits) { logits[0].value += 1000; };
  ASSERT_NO_FATAL_FAILURE(Start());
  const auto answer = Generate();
  ASSERT_OK(engine_->health());
  EXPECT_EQ(answer.joined.token_ids.size(), 6);
  EXPECT_THAT(answer.joined.token_ids, Each(kOddRank * kTokensPerRank));
}

TEST_F(GroupTest, Scenario5_3_TheChecksumCatchesAnotherToken) {
  options_.draft_model.clear();
  options_.speculation.reset();
  faults_.all_logits = [](Logit* logits) { logits[0].value += 1000; };
  ASSERT_NO_FATAL_FAILURE(Start());
  EXPECT_TRUE(Generate().joined.token_ids.empty());
  EXPECT_THAT(engine_->health(), FailsWith("checksum of rank 2 differs"));
}

// Logits are gathered, so the ranks would go on choosing the same tokens.
TEST_F(GroupTest, Scenario5_3_TheChecksumCatchesADriftInTheResidual) {
  faults_.after_sum = [](float* sums) { sums[0] += 0.01F; };
  ASSERT_NO_FATAL_FAILURE(Start());
  EXPECT_TRUE(Generate().joined.token_ids.empty());
  EXPECT_THAT(engine_->health(), FailsWith("checksum of rank 2 differs"));
}

TEST_F(GroupTest, Scenario5_2_ARankThatNeverArrivesIsNamed) {
  options_.step_timeout = 1s;
  faults_.before_sum = [this](float*) { release_.wait(); };
  ASSERT_NO_FATAL_FAILURE(Start());
  Generate();
  EXPECT_THAT(engine_->health(), FailsWith("in 1 s; waiting for rank 2"));
  release_.count_down();
}

TEST(PeersTest, AMissingRankIsNamed) {
  Peers leader({.rank = 0, .ranks = 4});
  leader.Deliver(2, {Topic::kExchange, "here"});
  EXPECT_THAT(leader.AllGather("", 1ms), FailsWith("waiting for ranks 1, 3"));
}

TEST(PeersTest, AStartEndsEvenIfNoRankWaitsForAnother) {
  Peers leader({.rank = 0, .ranks = 2});
  EXPECT_EQ(leader.CheckProgress(1h), absl::OkStatus());
  EXPECT_THAT(leader.CheckProgress(0ms), FailsWith("no rank is behind"));
  EXPECT_THAT(leader.health(), FailsWith("the start has made no progress"));
}

TEST(PeersTest, TheAdviceOutlivesTheErrorsThatFollowATimeout) {
  Peers leader({.rank = 0, .ranks = 2});
  leader.set_stall_advice("; try this");
  EXPECT_FALSE(leader.AllGather("", 1ms).ok());
  EXPECT_THAT(leader.Fail(absl::InternalError("an echo")),
              FailsWith("waiting for rank 1; try this"));
}

TEST(PeersTest, AFailureReachesEveryRank) {
  std::vector<absl::Status> heard(3);
  auto leader = StartThreadRanks(3, [&](Peers& own) {
    heard[own.rank()] = own.rank() == 1 ? own.Fail(absl::InternalError("oops"))
                                        : own.AllGather("", 1h).status();
  });
  heard[0] = leader->AllGather("", 1h).status();
  leader.reset();
  EXPECT_THAT(heard, Each(absl::InternalError("rank 1: oops")));
}

TEST(AgreementTest, AllRanksTakeTheLeastContextAndPool) {
  std::vector<MemoryPlan> plans = {{.max_model_len = 320, .pages = 40},
                                   {.max_model_len = 288, .pages = 12},
                                   {.max_model_len = 320, .pages = 10}};
  const auto agree = [&](Peers& own) {
    MemoryPlan& plan = plans[own.rank()];
    ASSERT_OK_AND_ASSIGN(plan, AgreeOnMemory(plan, {}, own));
    AwaitAllRanks({}, own).IgnoreError();  // The leader may stop it early.
  };
  agree(*StartThreadRanks(3, agree));
  for (const MemoryPlan& plan : plans) {
    EXPECT_EQ(plan.max_model_len, 288);
    EXPECT_EQ(plan.pages, 10);
  }
}

TEST(PlanBytesTest, APlanSurvivesAndADamagedOneIsRefused) {
  const std::string bytes =
      EncodePlan({.grants = {{.slot = 1, .index = 2, .page = 3}},
                  .streams = {{.slot = 4, .sampling = {.seed = 5}}},
                  .chunk_tokens = {6, 7}});
  ASSERT_OK_AND_ASSIGN(const StepPlan plan, DecodePlan(bytes));
  EXPECT_EQ(plan.grants.at(0).page, 3);
  EXPECT_EQ(plan.streams.at(0).sampling.seed, 5);
  EXPECT_THAT(plan.chunk_tokens, testing::ElementsAre(6, 7));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(DecodePlan(bytes.substr(0, size)), FailsWith("wrong size"));
  }
  EXPECT_THAT(DecodePlan(bytes + "x"), FailsWith("wrong size"));
}

}  // namespace
}  // namespace kdtree
