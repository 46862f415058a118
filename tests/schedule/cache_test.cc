// The prefix cache. The fake device fails any test that writes to a shared page
// or reads one that another prefix filled.

#include <algorithm>

#include "engine/schedule/page_pool.h"
#include "tests/schedule/rig.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Call = Rig::Call;
using Calls = std::vector<Call>;

constexpr int P = kPageTokens;  // NOLINT(readability-identifier-naming)

int Cached(const Answer& answer) {
  return answer.joined.finish.value().usage.cached_tokens;
}

int Cached(const Call& call) { return Cached(call.recorder->Wait()); }

// Takes and caches a page for each full one of `prefix`.
std::vector<int32_t> Fill(PagePool& pool, Prefix prefix) {
  std::vector<int32_t> chain;
  while (chain.size() < prefix.tokens.size() / P) {
    chain.push_back(pool.Take());
    EXPECT_EQ(pool.Cache(prefix, chain), chain.back());
  }
  return chain;
}

TEST(PagePoolTest, EveryTokenAndTheSaltMustAgree) {
  PagePool pool(4);
  const std::vector<int32_t> tokens = Plain(3 * P, 1).prompt;
  const std::vector<int32_t> chain = Fill(pool, {"a", tokens});
  EXPECT_EQ(pool.Match({"a", tokens}), chain);
  for (const char* salt : {"", "b", "aa"}) {
    EXPECT_THAT(pool.Match({salt, tokens}), IsEmpty());
  }
  for (int place = 0; place < 3 * P; ++place) {
    std::vector<int32_t> other = tokens;
    other[place] ^= 1 << 17;
    EXPECT_EQ(pool.Match({"a", other}).size(), place / P);
  }
}

TEST(PagePoolTest, EqualTokensAfterAnotherPrefixAreAnotherPage) {
  PagePool pool(4);
  std::vector<int32_t> tokens(2 * P, 7);
  const std::vector<int32_t> first = Fill(pool, {.tokens = tokens});
  tokens[0] = 8;
  const std::vector<int32_t> second = Fill(pool, {.tokens = tokens});
  EXPECT_NE(first[1], second[1]);
  EXPECT_EQ(pool.Match({.tokens = tokens}), second);
}

TEST(CacheTest, Scenario3_1_ARepeatEqualsTheBaselineAndComputesItsLastToken) {
  for (const auto& [length, cached] :
       {std::pair{1, 0}, {P - 1, 0}, {P, 0}, {P + 1, P}, {3 * P, 2 * P}}) {
    SCOPED_TRACE(length);
    Rig rig;
    EXPECT_EQ(Cached(rig.Serve(Plain(length, 50))), 0);
    EXPECT_EQ(Cached(rig.Serve(Plain(length, 50))), cached);
    EXPECT_EQ(rig.PrefilledTokens(), 2 * (length - 1) - cached);
  }
}

// B's prompt ends on a page edge, or its last token starts a page.
TEST(CacheTest, Scenario3_3_ASharerDraftsInPagesOfItsOwn) {
  for (const int length : {2 * P, 2 * P + 1}) {
    Rig rig({.chunk_tokens = 128});
    Calls calls = {{Plain(3 * P, 150)}, {Plain(length, 40)}};
    rig.AtStep(4, [&] { rig.Send(calls[1]); });
    rig.Serve(std::span(calls).first(1));
    rig.ExpectBaseline(calls[1]);
    EXPECT_EQ(Cached(calls[1]), (length - 1) / P * P);
    EXPECT_EQ(calls[0].recorder->Wait().runs,
              Rig().Serve(calls[0].request).runs);
  }
}

// An answer's last token has no KV, and nothing after its end is kept.
TEST(CacheTest, TheNextTurnFindsTheAnswerToo) {
  for (int length = 2 * P - 8; length < 2 * P + 8; ++length) {
    Rig rig;
    Request turn = Plain(10, length - 10);
    const std::vector<int32_t> answer = rig.Serve(turn).joined.token_ids;
    turn.prompt.insert(turn.prompt.end(), answer.begin(), answer.end());
    turn.prompt.resize(length + P, '?');
    EXPECT_EQ(Cached(rig.Serve(turn)), (length - 1) / P * P);
  }
}

TEST(CacheTest, SaltsKeepTenantsApart) {
  Rig rig;
  Request request = Plain(100, 5);
  for (const int cached : {0, 3 * P}) {
    for (const char* salt : {"", "alice", "bob"}) {
      request.cache_salt = salt;
      EXPECT_EQ(Cached(rig.Serve(request)), cached) << salt;
    }
  }
}

TEST(CacheTest, CanBeTurnedOff) {
  Rig rig({.cache = {.share_prefixes = false}});
  rig.Serve(Plain(100, 5));
  EXPECT_EQ(Cached(rig.Serve(Plain(100, 5))), 0);
}

TEST(CacheTest, EvictsTheEndOfTheLeastRecentlyUsedPrompt) {
  Rig rig({.speculation = kOff, .context = 128, .pages = 9});
  const auto send = [&](int seed) {
    return Cached(rig.Serve(Plain(3 * P + 1, 1, seed))) / P;
  };
  // Each prompt leaves three pages cached, and needs a fourth while it runs.
  const std::vector<int> found = {send(1), send(2), send(1),
                                  send(3), send(1), send(2)};
  EXPECT_THAT(found, ElementsAre(0, 0, 3, 0, 3, 2));
}

TEST(CacheTest, SharersFitWhereCopiesWouldNot) {
  Rig rig({.speculation = kOff, .context = 256, .pages = 16});
  rig.Serve(Plain(7 * P + 1, 1));
  Calls calls;
  while (calls.size() < 8) calls.push_back({Plain(7 * P + 1, 20)});
  rig.Serve(calls);
  EXPECT_TRUE(std::ranges::any_of(rig.plans(), [](const StepPlan& plan) {
    return plan.streams.size() == 8;
  }));
}

TEST(CacheTest, APromptThatManySendAtOnceIsComputedOnce) {
  constexpr int kShared = 30 * P;
  Rig rig({.context = 1024, .pages = 512});
  Calls calls;
  while (calls.size() < 6) {
    Request request = Plain(kShared + 10, 5);
    request.prompt[kShared] = 256 + static_cast<int32_t>(calls.size());
    calls.push_back({request});
  }
  rig.Serve(calls);
  EXPECT_EQ(rig.PrefilledTokens(), kShared + 6 * 9);
}

// Both compute the same answer, and one gives its pages back as it goes.
TEST(CacheTest, PagesThatWereComputedTwiceAreKeptOnce) {
  Rig rig({.context = 512, .pages = 22});
  rig.Serve(Calls{{Plain(4, 500)}, {Plain(4, 500)}});
  EXPECT_EQ(rig.Starts(), 2) << "neither is preempted";
}

TEST(CacheTest, Scenario3_4_APreemptedRequestResumesFromWhatIsLeft) {
  const auto recomputed = [](bool share_prefixes) {
    Rig rig({.context = 256,
             .pages = 12,
             .cache = {.share_prefixes = share_prefixes}});
    const Calls calls = {{Plain(4, 250, 1)}, {Plain(4, 250, 2)}};
    rig.Serve(calls);
    EXPECT_EQ(rig.Starts(), 3);
    EXPECT_EQ(Cached(calls[1]), 0) << "its own output is no hit";
    return rig.PrefilledTokens();
  };
  EXPECT_LE(recomputed(true), recomputed(false) - 3 * P);
}

TEST(HostTierTest, AConversationOutlivesItsPagesOnTheDevice) {
  Rig rig({.context = 256, .pages = 8, .cache = {.host_pages = 32}});
  Request turn = Plain(100, 100, 1);
  const std::vector<int32_t> answer = rig.Serve(turn).joined.token_ids;
  rig.Serve(Plain(255, 1, 2));
  const int before = rig.PrefilledTokens();

  turn.prompt.insert(turn.prompt.end(), answer.begin(), answer.end());
  turn.max_tokens = 20;
  EXPECT_EQ(Cached(rig.Serve(turn)), 6 * P);
  EXPECT_EQ(rig.PrefilledTokens() - before, 199 - 6 * P);

  size_t saves = 0;
  for (const StepPlan& plan : rig.plans()) saves += plan.saves.size();
  EXPECT_EQ(saves, 6 + 7) << "each page is saved once";
}

TEST(HostTierTest, EvictsLikeTheDeviceAndKeepsSaltsApart) {
  Rig rig({.context = 128, .pages = 4, .cache = {.host_pages = 8}});
  const auto send = [&](const char* salt) {
    Request request = Plain(3 * P + 30, 1);
    request.cache_salt = salt;
    return Cached(rig.Serve(request)) / P;
  };
  const std::vector<int> found = {send("a"), send("b"), send("a"),
                                  send("c"), send("a"), send("b")};
  EXPECT_THAT(found, ElementsAre(0, 0, 3, 0, 3, 2));
}

constexpr int kLongPages = 1200;

// Sends a long prompt that only the host has, beside `other`. Returns the plans
// that restore it.
std::vector<StepPlan> RestoreBeside(const Request& other, double step_seconds) {
  Rig rig({.speculation = kOff,
           .context = (kLongPages + 1) * P,
           .pages = kLongPages + 11,
           .chunk_tokens = 4096,
           .cache = {.host_pages = 3 * kLongPages},
           .seconds = [=](const StepPlan&) { return step_seconds; }});
  rig.Serve(Plain(kLongPages * P + 1, 1, 1));
  rig.Serve(Plain(kLongPages * P + 1, 4, 2));
  const Calls calls = {{other}, {Plain(kLongPages * P + 1, 1, 1)}};
  rig.Serve(calls);
  EXPECT_EQ(Cached(calls[1]), kLongPages * P);
  std::vector<StepPlan> plans = rig.plans();
  std::erase_if(plans, [](const auto& plan) { return plan.restores.empty(); });
  return plans;
}

std::vector<size_t> Restores(const std::vector<StepPlan>& plans) {
  std::vector<size_t> counts;
  counts.reserve(plans.size());
  for (const StepPlan& plan : plans) counts.push_back(plan.restores.size());
  return counts;
}

TEST(HostTierTest, AStepOfStreamsRestoresWhatItsTimeHides) {
  const Request stream = Plain(5, 20, 3);
  const std::vector<StepPlan> plans = RestoreBeside(stream, 0.01);
  // Ten pages never left the device.
  EXPECT_THAT(Restores(plans), ElementsAre(200, 200, 200, 200, 200, 190));
  for (const StepPlan& plan : plans) {
    EXPECT_EQ(plan.streams.at(0).sampling.seed, 3);
  }
  EXPECT_THAT(Restores(RestoreBeside(stream, 0.02)),
              ElementsAre(400, 400, 390));
}

TEST(HostTierTest, WithNoStreamWaitingAStepRestoresTheMost) {
  EXPECT_THAT(Restores(RestoreBeside(Plain(5, 1, 3), 0.01)),
              ElementsAre(512, 512, 166));
}

}  // namespace
}  // namespace kdtree
