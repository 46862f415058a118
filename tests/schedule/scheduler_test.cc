#include <algorithm>
#include <thread>

#include "engine/schedule/budget.h"
#include "engine/schedule/pages.h"
#include "tests/schedule/rig.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;
using ::testing::Pair;
using Call = Rig::Call;
using Calls = std::vector<Call>;

// The budget and width of each stream.
std::vector<std::pair<int, int>> Trees(const StepPlan& plan) {
  std::vector<std::pair<int, int>> trees;
  trees.reserve(plan.streams.size());
  for (const Stream& stream : plan.streams) {
    trees.emplace_back(stream.budget, stream.width);
  }
  return trees;
}

std::function<int()> Cycle(std::vector<int> accepted) {
  return [accepted = std::move(accepted), next = size_t{0}]() mutable {
    return accepted[next++ % accepted.size()];
  };
}

// After a prompt of one token, says the alphabet, but `token` at `place`.
Model Alphabet(size_t place, int32_t token) {
  return [=](std::span<const int32_t> context, const Sampling&) {
    const size_t next = context.size() - 1;
    return Choice{.chosen = {.token = next == place
                                          ? token
                                          : static_cast<int32_t>('a' + next)}};
  };
}

TEST(SchedulerTest, APromptsLastTokenIsTheRootOfItsFirstStream) {
  Rig rig({.chunk_tokens = 40});
  const Request request = Plain(100, 1);
  rig.Serve(request);
  const std::vector<StepPlan>& plans = rig.plans();
  ASSERT_EQ(plans.size(), 3);
  EXPECT_THAT(plans[0].chunks, ElementsAre(Field(&Chunk::tokens, 40)));
  EXPECT_THAT(plans[1].chunks, ElementsAre(Field(&Chunk::tokens, 40)));
  EXPECT_THAT(plans[2].chunks, ElementsAre(Field(&Chunk::tokens, 19)));
  EXPECT_THAT(Trees(plans[2]), ElementsAre(Pair(0, 0)));
  EXPECT_EQ(plans[2].resets.at(0).cursor.position, 99);
  EXPECT_EQ(plans[2].resets.at(0).cursor.token, request.prompt.back());
}

TEST(SchedulerTest, StreamsKeepMovingWhileAPromptIsPrefilled) {
  Rig rig({.speculation = kOff, .chunk_tokens = 16});
  rig.Serve(Calls{{Plain(1, 30)}, {Plain(161, 1)}});
  for (int step = 1; step <= 10; ++step) {
    EXPECT_EQ(rig.plans().at(step).chunk_tokens.size(), 16);
    EXPECT_FALSE(rig.plans().at(step).streams.empty());
  }
}

TEST(SchedulerTest, LaunchesNoStreamThatIsSureToHaveFinished) {
  Rig rig({.speculation = kOff});
  rig.Serve(Plain(5, 10));
  EXPECT_EQ(rig.plans().size(), 10);
}

TEST(SchedulerTest, LaunchesAStepBeforeItCommitsTheLast) {
  Rig rig({.speculation = kOff, .model = Alphabet(3, kEndToken)});
  EXPECT_EQ(rig.Serve({.prompt = {0}, .max_tokens = 20}).joined.text, "abc");
  EXPECT_EQ(rig.plans().size(), 5);
}

TEST(SchedulerTest, EachKindOfSpeculationAsksForItsTree) {
  const auto second_step = [](Speculation speculation) {
    Rig rig({.speculation = speculation});
    Request plain = Plain(5, 40);
    plain.disable_speculation = true;
    rig.Serve(Calls{{Plain(5, 40)}, {plain}});
    return Trees(rig.plans().at(2));
  };
  EXPECT_THAT(second_step(kOff), ElementsAre(Pair(0, 0), Pair(0, 0)));
  EXPECT_THAT(second_step(kChain), ElementsAre(Pair(7, 1), Pair(0, 0)));
  EXPECT_THAT(second_step(TreeOf(3)), ElementsAre(Pair(3, 3), Pair(0, 0)));
  EXPECT_THAT(second_step(TreeOf(64)),
              ElementsAre(Pair(64, kPoolSize), Pair(0, 0)));
}

TEST(SchedulerTest, TreesShrinkEvenlyToFitTheRows) {
  Rig rig({.tree_rows = 20});
  Calls calls = {
      {Plain(5, 60)}, {Plain(5, 60)}, {Plain(5, 60)}, {Plain(5, 60)}};
  calls[3].request.disable_speculation = true;
  rig.Serve(calls);
  EXPECT_THAT(Trees(rig.plans().at(2)),
              ElementsAre(Pair(5, 5), Pair(5, 5), Pair(5, 5), Pair(0, 0)));

  EXPECT_EQ(TreeRows(kOff, 128), 128);
  EXPECT_EQ(TreeRows(kChain, 128), 1024);
  EXPECT_EQ(TreeRows(TreeOf(64), 128), 2048);
  EXPECT_EQ(TreeRows(TreeOf(64), 4096), 4096);
}

// The first token comes alone, so the run under test is places 1 to 7.
TEST(SchedulerTest, Scenario1_1_TheEarliestEndInARunWins) {
  const Request endless = {.prompt = {0}, .max_tokens = 26};
  ASSERT_THAT(Rig({.model = Alphabet(0, 'a'), .accepted = Cycle({6})})
                  .Serve(endless)
                  .runs,
              ElementsAre(1, 7, 7, 7, 4));

  for (int stop = 1; stop <= 7; ++stop) {
    for (int limit = 1; limit <= 7; ++limit) {
      for (const int32_t token : {kEndToken, int32_t{'!'}, int32_t{'?'}}) {
        SCOPED_TRACE(testing::Message()
                     << stop << " " << limit << " " << token);
        Rig rig({.model = Alphabet(stop, token), .accepted = Cycle({6})});
        const Answer answer = rig.Serve({.prompt = {0},
                                         .max_tokens = limit + 1,
                                         .stop = {"!"},
                                         .stop_token_ids = {'?'}});
        const bool stopped = stop <= limit;
        EXPECT_THAT(answer.runs, ElementsAre(1, std::min(stop, limit)));
        EXPECT_EQ(answer.joined.text,
                  std::string("abcdefgh", stopped ? stop : limit + 1));
        EXPECT_EQ(answer.joined.finish->reason,
                  stopped ? FinishReason::kStop : FinishReason::kLength);
      }
    }
  }
}

TEST(SchedulerTest, TextHeldForAStopStringIsReleasedAtTheEnd) {
  Rig rig({.model = Alphabet(3, kEndToken)});
  Request request = {.prompt = {0}, .max_tokens = 20, .stop = {"bcx"}};
  EXPECT_EQ(rig.Serve(request).joined.text, "abc");
  request.max_tokens = 2;
  EXPECT_EQ(rig.Serve(request).joined.text, "ab");
}

// The pool and the slot hold the context and not one token more.
TEST(SchedulerTest, Scenario1_2_DraftsDoNotMoveTheContextLimit) {
  constexpr int kContext = 2 * kPageTokens;
  for (const Speculation speculation : {kChain, TreeOf(16)}) {
    for (int accepted = 0; accepted <= kMaxTreeDepth; ++accepted) {
      Rig rig({.speculation = speculation,
               .context = kContext,
               .pages = 2,
               .accepted = Cycle({accepted})});
      for (int room = 1; room <= 20; ++room) {
        const Answer answer = rig.Serve(Plain(kContext - room, room));
        EXPECT_EQ(answer.joined.token_ids.size(), room);
        EXPECT_EQ(answer.joined.finish->reason, FinishReason::kLength);
        if (room > kBlockSize) {
          EXPECT_EQ(answer.runs.at(1), accepted + 1);
        }
      }
    }
  }
}

TEST(SchedulerTest, Scenario1_5_EveryTokenOfARunHasItsLogprobs) {
  Rig rig({.accepted = Cycle({0, 3, 7})});
  Request request = Plain(10, 20);
  request.logprobs = 3;
  const Answer answer = rig.Serve(request);
  EXPECT_THAT(answer.runs, ElementsAre(1, 4, 8, 1, 4, 2));
  ASSERT_EQ(answer.joined.logprobs.size(), 20);
  EXPECT_THAT(answer.joined.logprobs,
              Each(Field(&TokenLogprobs::top, testing::SizeIs(3))));
}

TEST(SchedulerTest, Scenario3_4_APreemptedRequestGivesTheSameAnswer) {
  Rig rig({.context = 256, .pages = 9, .accepted = Cycle({1, 0, 5})});
  Calls calls = {{Plain(4, 100, 1)}, {Plain(4, 250, 2)}, {Plain(4, 250, 3)}};
  calls[2].request.logprobs = 2;
  rig.Serve(calls);

  int starts = 0;
  for (const StepPlan& plan : rig.plans()) {
    starts += !plan.resets.empty() && plan.streams.back().sampling.seed == 3;
  }
  EXPECT_GE(starts, 3) << "the youngest is preempted twice";
}

TEST(SchedulerTest, ALargeRequestIsNotStarvedBySmallOnes) {
  Rig rig({.context = 256, .pages = 8});
  Calls calls = {{Plain(40, 40)}, {Plain(250, 6, /*seed=*/1)}};
  while (calls.size() < 40) calls.push_back({Plain(4, 40, /*seed=*/2)});
  rig.Serve(calls);

  // Small ones pass it while the first request keeps it out, but no longer.
  int64_t passed = 0;
  for (const StepPlan& plan : rig.plans()) {
    if (plan.resets.empty()) continue;
    if (plan.streams.back().sampling.seed == 1) break;
    if (plan.streams.back().sampling.seed == 2)
      passed += std::ssize(plan.resets);
  }
  EXPECT_GT(passed, 0);
  EXPECT_LT(passed, 8);
}

TEST(SchedulerTest, ARequestThatPassedAnotherDoesNotKeepItOut) {
  Rig rig({.speculation = kOff, .context = 256, .pages = 8});
  rig.Serve(Calls{{Plain(40, 20, 1)}, {Plain(250, 6, 2)}, {Plain(4, 200, 3)}});

  std::vector<uint64_t> starts;
  for (const StepPlan& plan : rig.plans()) {
    if (plan.resets.empty()) continue;
    starts.push_back(plan.streams.back().sampling.seed);
  }
  EXPECT_THAT(starts, ElementsAre(1, 3, 2, 3));
}

TEST(SchedulerTest, Scenario4_1_CancelBetweenChunks) {
  const Calls calls = {{Plain(200, 10)}, {Plain(200, 10)}};
  Rig rig({.pages = 8, .slots = 1, .chunk_tokens = 20});
  rig.AtStep(2, [&] { rig.Cancel(calls[0]); });
  rig.Serve(calls);
  EXPECT_THAT(calls[0].recorder->Wait().error, FailsWith("by the test"));
  ASSERT_OK(calls[1].recorder->Wait().error);
  EXPECT_THAT(rig.plans().at(3).chunks,
              ElementsAre(Field(&Chunk::position, kPageTokens)))
      << "of the 60 tokens that were computed, only the full page is kept";
}

TEST(SchedulerTest, Scenario4_1_CancelWhileQueued) {
  const Calls calls = {{Plain(10, 100)}, {Plain(10, 10)}};
  Rig rig({.slots = 1});
  rig.AtStep(2, [&] {
    EXPECT_EQ(rig.engine().load().waiting_requests, 1);
    EXPECT_EQ(rig.engine().load().running_requests, 1);
    rig.Cancel(calls[1]);
  });
  rig.Serve(calls);
  EXPECT_THAT(calls[1].recorder->Wait().error, FailsWith("by the test"));
  EXPECT_EQ(rig.Starts(), 1);
}

TEST(SchedulerTest, Scenario4_1_CancelDuringVerification) {
  const Calls calls = {{Plain(10, 200)}};
  Rig rig;
  rig.AtStep(3, [&] {
    rig.Cancel(calls[0]);
    rig.Cancel(calls[0]);
  });
  rig.Serve(calls);
  EXPECT_THAT(calls[0].recorder->Wait().error, FailsWith("by the test"));
  EXPECT_EQ(rig.plans().size(), 4);

  rig.Cancel(calls[0]);
  ASSERT_OK(rig.Serve(Plain(10, 200)).error);
}

// Start-up refuses a pool below one context; see memory_plan_test.cc.
TEST(SchedulerTest, Scenario4_7_APromptThatFillsThePoolBlocksNobody) {
  Rig rig({.context = 128, .pages = 4});
  const Calls calls = {{Plain(3, 50)}, {Plain(127, 1)}, {Plain(3, 5)}};
  rig.Serve(calls);
  for (const Call& call : calls) ASSERT_OK(call.recorder->Wait().error);
}

TEST(SchedulerTest, AFailedStepFailsEveryRequestAndHealth) {
  Rig rig({.slots = 2, .failing_step = 3});
  ASSERT_OK(rig.engine().health());
  const Calls calls = {{Plain(5, 200)}, {Plain(5, 200)}, {Plain(5, 200)}};
  const Call arriving = {Plain(5, 5)};
  rig.AtStep(4, [&] { rig.Send(arriving); });
  rig.Serve(calls);
  const Call late = {Plain(5, 5)};
  rig.Send(late);

  EXPECT_THAT(rig.engine().health(), FailsWith("fell over"));
  for (const Call& call : {calls[0], calls[1], calls[2], arriving, late}) {
    EXPECT_EQ(call.recorder->Wait().error, rig.engine().health());
  }
}

TEST(SchedulerTest, ShutdownEndsOpenRequestsAsUnavailable) {
  Rig rig({.slots = 1});
  Engine& engine = rig.engine();
  std::promise<void> started;
  rig.AtStep(2, [&] {
    started.set_value();
    while (engine.health().ok()) std::this_thread::yield();
  });
  const Calls calls = {{Plain(5, 200)}, {Plain(5, 200)}};
  for (const Call& call : calls) rig.Send(call);
  started.get_future().wait();
  rig.ShutDown();
  for (const Call& call : calls) {
    EXPECT_TRUE(absl::IsUnavailable(call.recorder->Wait().error));
  }
  EXPECT_THAT(calls[1].recorder->Wait().runs, IsEmpty());
}

Request RandomRequest(Dice& dice, int context) {
  const int prompt = dice.Between(1, dice.OneIn(2) ? context - 1 : 10);
  const int room = context - prompt;
  Request request = Plain(prompt, dice.OneIn(2) ? room : dice.Between(1, room),
                          /*seed=*/dice.Between(0, 2));
  // Prompts part at any place, and so do the answers to equal prompts.
  if (dice.OneIn(3)) request.prompt[dice.Between(0, prompt - 1)] ^= 1;
  request.sampling.seed = dice.Between(0, 2);
  if (dice.OneIn(8)) request.cache_salt = "salt";
  request.ignore_eos = dice.OneIn(2);
  request.disable_speculation = dice.OneIn(5);
  if (dice.OneIn(3)) request.logprobs = dice.Between(0, kMaxTopTokens);
  if (dice.OneIn(4)) request.stop = {"ab", "cab", "hhh"};
  if (dice.OneIn(8)) request.stop_token_ids = {'z', 'c'};
  return request;
}

TEST(SchedulerTest, RandomTrafficOnATinyPoolGetsBaselineAnswers) {
  int preemptions = 0;
  int cancels = 0;
  int hits = 0;
  size_t restores = 0;
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const int context = dice.Between(12, 300);
    const int slots = dice.Between(1, 8);
    const Speculation kinds[] = {kOff, kChain, TreeOf(dice.Between(1, 64))};
    Rig rig({.speculation = kinds[seed % 3],
             .context = context,
             .pages = PagesFor(context) + dice.Between(0, 6),
             .slots = slots,
             .chunk_tokens = dice.Between(1, 80),
             .tree_rows = slots * dice.Between(1, 20),
             .accepted = [&] { return dice.Between(0, 9); },
             .cache = {.share_prefixes = !dice.OneIn(5),
                       .host_pages = dice.OneIn(3) ? 0 : dice.Between(1, 60),
                       .most_moves = dice.OneIn(2) ? dice.Between(1, 3) : 512},
             .prices = {1e-3, dice.OneIn(2) ? 1e-2 : 1e-6, 1e-6, 1e-6},
             .seconds =
                 [&](const StepPlan&) { return dice.Between(0, 400) / 1e3; }});

    Calls calls;
    size_t sent = 0;
    size_t ended = 0;
    const auto send_next = [&] {
      if (sent < calls.size()) rig.Send(calls[sent++]);
    };
    const auto on_end = [&] {
      if (++ended == sent) send_next();
    };
    while (calls.size() < 30) {
      calls.push_back(
          {RandomRequest(dice, context), std::make_shared<Recorder>(on_end)});
    }
    rig.EachStep([&] {
      while (dice.OneIn(8)) send_next();
      if (dice.OneIn(15)) rig.Cancel(calls[dice.Between(0, 29)]);
    });
    send_next();

    for (const Call& call : calls) {
      rig.ExpectBaseline(call);
      const std::optional<Finish>& finish = call.recorder->Wait().joined.finish;
      cancels += !finish;
      hits += finish && finish->usage.cached_tokens > 0;
    }
    rig.ExpectClean();
    for (const StepPlan& plan : rig.plans()) restores += plan.restores.size();
    preemptions += std::max(rig.Starts() - 30, 0);
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cancels, 100);
  EXPECT_GT(hits, 1000);
  EXPECT_GT(restores, 1000);
}

TEST(SchedulerTest, ManyThreadsSubmitAndCancelAtOnce) {
  Rig rig({.context = 100, .pages = 10, .cache = {.host_pages = 20}});
  const auto client = [&rig](int seed) {
    Dice dice(seed);
    for (int i = 0; i < 100; ++i) {
      const Call call = {RandomRequest(dice, 100)};
      const RequestId id = rig.engine().Submit(call.request, call.recorder);
      if (dice.OneIn(2)) rig.engine().Cancel(id, absl::CancelledError(""));
      rig.ExpectBaseline(call);
    }
  };
  std::vector<std::jthread> clients(8);
  for (int seed = 0; seed < 8; ++seed)
    clients[seed] = std::jthread(client, seed);
  clients.clear();
  rig.ExpectClean();
}

}  // namespace
}  // namespace kdtree
