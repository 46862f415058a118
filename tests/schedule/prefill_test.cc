// How prompts share steps with streams and with each other. Time is simulated.

#include <algorithm>
#include <cmath>

#include "engine/schedule/chunks.h"
#include "tests/schedule/rig.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using Call = Rig::Call;
using Calls = std::vector<Call>;

constexpr int kLong = 128 * 1024;

// About those of K2.6 on eight GPUs that share a PCIe bus.
constexpr PrefillCost::Prices kPrices = {0.045, 1.3e-4, 5e-8, 5e-9};

PrefillCost::Prices Times(PrefillCost::Prices factors) {
  for (size_t i = 0; i < factors.size(); ++i) factors[i] *= kPrices[i];
  return factors;
}

// Not what PrefillCost assumes: the experts that are read level off as rows
// are added, rows go by tiles, and there is noise.
class Device {
 public:
  double slowdown = 1;

  double Seconds(const StepPlan& plan) {
    Work work;
    for (const Stream& stream : plan.streams) work.Add(stream.budget + 1, 0);
    for (const Chunk& chunk : plan.chunks) {
      work.Add(RoundUp(chunk.tokens, 16), chunk.position);
    }
    const double seconds = kPrices[0] * (1 - 0.9 * std::exp(-work.rows / 48)) +
                           kPrices[1] * work.rows + kPrices[2] * work.cells +
                           kPrices[3] * work.pairs;
    steps.push_back(seconds * slowdown * dice_.Between(95, 105) / 100);
    return steps.back();
  }

  RigOptions Options(const PrefillCost::Prices& guess) {
    return {.speculation = TreeOf(7),
            .context = kLong + 4096,
            .pages = 6000,
            .chunk_tokens = 4096,
            .accepted = [] { return 0; },
            .prices = guess,
            .seconds = [this](const StepPlan& plan) { return Seconds(plan); }};
  }

  std::vector<double> steps;

 private:
  Dice dice_{1};
};

// The times of the steps that hold both a chunk and the first request's stream.
std::vector<double> MixedSteps(const Rig& rig, const Device& device) {
  std::vector<double> seconds;
  for (size_t i = 0; i < rig.plans().size(); ++i) {
    const StepPlan& plan = rig.plans()[i];
    if (plan.chunks.empty() || plan.streams.empty()) continue;
    if (plan.streams[0].budget > 0) seconds.push_back(device.steps[i]);
  }
  return seconds;
}

// The step in which the request with this seed gets its first token.
int FirstToken(const Rig& rig, uint64_t seed) {
  const auto found = std::ranges::find_if(rig.plans(), [=](const auto& plan) {
    return std::ranges::any_of(plan.streams, [=](const Stream& stream) {
      return stream.sampling.seed == seed;
    });
  });
  return static_cast<int>(found - rig.plans().begin());
}

// Serves `prompt` beside a stream that lasts until it has been answered.
void ServeBesideAStream(Rig& rig, Request prompt) {
  const Call stream = {Plain(5, 4000, /*seed=*/99)};
  rig.Serve(Calls{stream, {std::move(prompt)}});
}

TEST(PrefillTest, StreamsWaitUnderAQuarterSecondThroughALongPrompt) {
  // Nothing can correct a low guess before it is used, so guesses err high.
  for (const PrefillCost::Prices& error : {PrefillCost::Prices{1, 1, 1, 1},
                                           {0.7, 1.2, 2, 4},
                                           {30, 30, 30, 30},
                                           {1, 5, 0.1, 0.1}}) {
    SCOPED_TRACE(testing::PrintToString(error));
    Device device;
    Rig rig(device.Options(Times(error)));
    ServeBesideAStream(rig, Plain(kLong, 1));
    std::vector<double> steps = MixedSteps(rig, device);
    std::ranges::sort(steps);
    EXPECT_LT(steps.back(), 0.25);
    EXPECT_GT(steps[steps.size() / 10], 0.17) << "chunks are needlessly small";
    EXPECT_EQ(std::ssize(steps), FirstToken(rig, 0)) << "a step left one out";
  }
}

TEST(PrefillTest, ChunksSoonFollowALowGuessASlowdownAndAStall) {
  Device device;
  Rig rig(device.Options(Times({0.3, 0.3, 0.3, 0.3})));
  rig.AtStep(40, [&] { device.slowdown = 2; });
  rig.AtStep(80, [&] { device.slowdown = 50; });
  rig.AtStep(81, [&] { device.slowdown = 2; });
  ServeBesideAStream(rig, Plain(kLong / 2, 1));
  for (const int first : {7, 47, 87}) {
    for (int step = first; step < first + 33; ++step) {
      EXPECT_NEAR(device.steps.at(step), kStreamStepSeconds, 0.05) << step;
    }
  }
}

TEST(PrefillTest, APromptThatIsAloneTakesLongerSteps) {
  Device device;
  Rig rig(device.Options(kPrices));
  rig.Serve(Plain(kLong, 1));
  EXPECT_EQ(rig.plans().front().chunk_tokens.size(), 4096);
  EXPECT_NEAR(std::ranges::max(device.steps), kPromptStepSeconds, 0.15);
}

// The second long prompt does not fit in the pool beside the first.
TEST(PrefillTest, AShortRequestPassesLongOnes) {
  Device device;
  Rig rig(device.Options(kPrices));
  rig.Serve(Calls{{Plain(kLong, 1, 1)},
                  {Plain(kLong, 1, 2)},
                  {Plain(kLong / 4, 1, 3)},
                  {Plain(500, 5, 4)}});
  EXPECT_EQ(FirstToken(rig, 4), 1);
  EXPECT_LT(FirstToken(rig, 3), FirstToken(rig, 1));
  EXPECT_LT(FirstToken(rig, 1), FirstToken(rig, 2));
}

TEST(PrefillTest, AShortRequestDoesNotFollowALongOneThatStartsAlike) {
  Rig rig({.context = 4096, .pages = 512});
  Calls calls = {{Plain(2000, 1, 1)}, {Plain(4000, 1, 2)}, {Plain(70, 1, 2)}};
  calls[2].request.sampling.seed = 3;
  rig.Serve(calls);
  EXPECT_LE(FirstToken(rig, 3), 3);
}

TEST(PrefillTest, ShortPromptsLeaveTheOldestHalfOfEachStep) {
  Rig rig({.context = 1024, .pages = 256, .chunk_tokens = 100});
  Calls calls = {{Plain(1001, 1, 1)}};
  for (int seed = 2; seed < 100; ++seed) calls.push_back({Plain(30, 1, seed)});
  rig.Serve(calls);
  EXPECT_EQ(FirstToken(rig, 1), 18);
}

TEST(PrefillTest, APromptMovesEvenIfStreamsFillTheStep) {
  const PrefillCost cost({1e-3, 1e-3, 1e-12, 1e-12});
  const StepRoom room = {.tokens = 4096, .seconds = kStreamStepSeconds};
  Backlog prompt = {.tokens = kLong};
  SizeChunks({&prompt, 1}, {.rows = 2000}, room, cost);
  EXPECT_EQ(prompt.taken, 500);

  prompt.taken = 0;
  SizeChunks({&prompt, 1}, {}, room, PrefillCost({1, 1, 1, 1}));
  EXPECT_EQ(prompt.taken, kPageTokens);
}

}  // namespace
}  // namespace kdtree
