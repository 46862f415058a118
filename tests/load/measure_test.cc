#include <atomic>
#include <latch>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/load/driver.h"
#include "client/load/summary.h"
#include "client/load/workload.h"
#include "tests/testing.h"

namespace kdtree::load {
namespace {

using ::testing::ElementsAre;

Sample& Add(Samples& samples, const std::vector<float>& chunks_ms, int tokens) {
  Sample& sample = *samples.Add();
  sample.set_conversation(samples.size() - 1);
  sample.mutable_chunks_ms()->Add(chunks_ms.begin(), chunks_ms.end());
  sample.set_end_ms(chunks_ms.back());
  sample.mutable_usage()->set_completion_tokens(tokens);
  return sample;
}

Samples Answers(const std::vector<std::string>& texts) {
  Samples samples;
  for (const std::string& text : texts) Add(samples, {1}, 1).set_text(text);
  return samples;
}

TEST(SummaryTest, CountsTokensFromUsageAndLeavesOutFailures) {
  Samples samples;
  Add(samples, {100, 150, 200}, 11).mutable_usage()->set_target_forwards(3);
  Add(samples, {300, 400}, 6).mutable_usage()->set_target_forwards(2);
  Add(samples, {200}, 3).mutable_usage()->set_target_forwards(3);
  Add(samples, {1, 500}, 99).set_error("full");

  const Summary summary = Summarize(samples);
  EXPECT_EQ(summary.succeeded(), 3);
  EXPECT_EQ(summary.errors().at("full"), 1);
  EXPECT_EQ(summary.output_tokens_per_s(), 20 / 0.5);
  EXPECT_EQ(summary.tokens_per_pass(), 20.0 / 8);
  EXPECT_EQ(summary.first_token_ms().p50(), 200);
  EXPECT_DOUBLE_EQ(summary.first_token_ms().p90(), 280);
  // An answer in one chunk has no time between tokens to show.
  EXPECT_THAT(TimesOf(samples).inter_token, ElementsAre(10, 20));
  EXPECT_THAT(TimesOf(samples).chunk_gap, ElementsAre(50, 50, 100));
}

TEST(SummaryTest, AgreementCountsOnlyRequestsThatBothAnswered) {
  Samples saved = Answers({"same", "abcd", "lost"});
  saved[2].set_error("full");
  const Agreement agreement =
      Compare(saved, Answers({"same", "abXd", "other", "extra"}));
  EXPECT_EQ(agreement.compared(), 2);
  EXPECT_EQ(agreement.identical(), 1);
  EXPECT_EQ(agreement.common_prefix_share(), (1 + 0.5) / 2);
  EXPECT_EQ(agreement.first_difference(),
            R"(conversation 1, turn 0, from byte 2: "Xd" was "cd")");
}

// Answers "!" to any prompt but one that ends in "fail".
class FakeEndpoint : public Endpoint {
 public:
  std::string name() const override { return "fake"; }

  absl::StatusOr<v1::Usage> Stream(const Query& query,
                                   const OnChunk& on_chunk) override {
    while_open();
    const std::lock_guard lock(mutex_);
    prompts.push_back(query.PlainPrompt());
    salts.insert(query.cache_salt);
    if (prompts.back().ends_with("fail")) return absl::InternalError("no");
    on_chunk("", "!");
    return v1::Usage();
  }

  std::function<void()> while_open = [] {};
  std::vector<std::string> prompts;
  std::set<std::string> salts;

 private:
  std::mutex mutex_;
};

Workload OneConversation(const std::vector<std::string>& turns) {
  Workload workload;
  workload.add_conversations()->mutable_turns()->Add(turns.begin(),
                                                     turns.end());
  return workload;
}

Load AtOnce(int concurrency, int conversations) {
  Load load;
  load.set_concurrency(concurrency);
  load.set_conversations(conversations);
  return load;
}

TEST(DriverTest, AnswersJoinTheHistoryUntilARequestFails) {
  FakeEndpoint server;
  const Samples samples =
      Drive(server, OneConversation({"a", "b", "fail", "c"}), AtOnce(1, 1), {});
  EXPECT_THAT(server.prompts, ElementsAre("a", "a!b", "a!b!fail"));
  EXPECT_EQ(samples[2].error(), "INTERNAL: no");
}

TEST(DriverTest, AReplayAsksWhatTheSavedRunAsked) {
  FakeEndpoint server;
  Drive(server, OneConversation({"a", "b"}), AtOnce(1, 1), Answers({"?"}));
  EXPECT_THAT(server.prompts, ElementsAre("a", "a?b"));
}

TEST(DriverTest, KeepsExactlyTheConcurrencyOpenAndNeverRepeatsASaltedPrompt) {
  FakeEndpoint server;
  std::atomic<int> begun = 0, open = 0;
  std::latch full(4);
  server.while_open = [&] {
    EXPECT_LE(++open, 4);
    if (++begun <= 4) full.arrive_and_wait();
    --open;
  };
  EXPECT_EQ(Drive(server, OneConversation({"a"}), AtOnce(4, 40), {}).size(),
            40);
  EXPECT_EQ(server.salts.size(), 40);
}

TEST(DriverTest, ArrivalsWaitForNoAnswerAndAreTimedFromTheirSchedule) {
  FakeEndpoint server;
  std::latch all_open(2);
  server.while_open = [&] { all_open.arrive_and_wait(); };
  Load load = AtOnce(0, 2);
  load.add_arrivals_s(-5);  // As if the client were five seconds behind.
  load.add_arrivals_s(0.01);
  const Samples samples = Drive(server, OneConversation({"a"}), load, {});
  EXPECT_EQ(samples[1].arrival_s(), 0.01);
  EXPECT_GE(samples[0].chunks_ms(0), 5010);
}

}  // namespace
}  // namespace kdtree::load
