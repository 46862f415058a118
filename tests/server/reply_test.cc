// From the commit routine through the relay: what both protocols share.

#include <future>
#include <random>

#include "absl/strings/str_cat.h"
#include "engine/text/chat_markers.h"
#include "engine/text/utf8.h"
#include "server/request/relay.h"
#include "tests/server/fake_engine.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

// The deltas that a transport is given.
std::vector<Delta> Deliver(Relay::Mode mode, const Request& request,
                           const std::string& output,
                           const std::function<bool(size_t)>& ends_run) {
  FakeEngine engine;
  std::vector<Delta> deltas;
  std::promise<void> ended;
  std::shared_ptr<Relay> relay;
  WorkerPool sender(1);
  relay = std::make_shared<Relay>(
      mode, sender, [&](const absl::StatusOr<Delta>& delta) {
        deltas.push_back(delta.value());
        delta->finish ? ended.set_value() : relay->Sent();
      });
  relay->Start(engine, request);
  engine.Play(0, output, [&](size_t count) {
    std::promise<void> caught_up;  // Or the relay would merge the passes.
    sender.Post([&] { caught_up.set_value(); });
    caught_up.get_future().wait();
    return ends_run(count);
  });
  ended.get_future().wait();
  return deltas;
}

const std::string& Checked(const std::string& piece) {
  std::string valid;
  Utf8Decoder().Push(piece, valid);
  EXPECT_EQ(valid, piece);
  EXPECT_THAT(piece, testing::Not(testing::ContainsRegex("<\\||think>")));
  return piece;
}

// Every field of the answer, as a client would put it together.
std::string Join(const std::vector<Delta>& deltas) {
  std::string reasoning, text, ids, ending;
  std::vector<std::string> calls;
  for (const Delta& delta : deltas) {
    reasoning += Checked(delta.reasoning);
    text += Checked(delta.text);
    for (const int32_t id : delta.token_ids) absl::StrAppend(&ids, id, " ");
    for (const ToolCallDelta& call : delta.tool_calls) {
      if (call.index == std::ssize(calls)) {
        calls.push_back(absl::StrCat(call.id, " ", Checked(call.name), " "));
      } else {
        EXPECT_EQ(call.id + call.name, "");
      }
      calls.at(call.index) += Checked(call.arguments);
    }
    if (!delta.finish) continue;
    absl::StrAppend(&ending, static_cast<int>(delta.finish->reason), " ",
                    delta.finish->usage.completion_tokens);
  }
  return testing::PrintToString(std::tie(reasoning, text, calls, ids, ending));
}

TEST(ReplyTest, Scenario2_AStreamEqualsTheWholeAnswerHoweverItIsSplit) {
  const std::string_view pieces[] = {
      marker::kThink,
      marker::kThinkEnd,
      marker::kSection,
      marker::kSectionEnd,
      marker::kCall,
      marker::kArguments,
      marker::kCallEnd,
      marker::kMiddle,
      "<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>",
      "g:7",
      "{\"a\": 1}",
      " ",
      "\n",
      "😀",
      "E",
      "ND",
      "!"};
  std::mt19937 random(7);
  int calls = 0;
  for (int round = 0; round < 400; ++round) {
    std::string output;
    for (int n = random() % 16; n > 0; --n) {
      output += pieces[random() % std::size(pieces)];
    }
    output += marker::kEnd;
    const Request request = {
        .prompt = {1},
        .max_tokens = 1 + static_cast<int>(random() % 100),
        .stop = {"END", "😀!"},
        .reply =
            ReplyOptions{.starts_in_reasoning = random() % 2 == 0,
                         .max_tool_calls = static_cast<int>(random() % 8)}};
    SCOPED_TRACE(output);
    const std::vector<Delta> whole = Deliver(
        Relay::Mode::kWhole, request, output, [](size_t) { return false; });
    ASSERT_EQ(whole.size(), 1);
    calls += whole[0].tool_calls.size();

    const size_t cut = 1 + random() % whole[0].token_ids.size();
    const std::function<bool(size_t)> splits[] = {
        [](size_t) { return true; }, [&](size_t count) { return count == cut; },
        [&](size_t) { return random() % 4 == 0; }};
    for (const auto& split : splits) {
      for (const auto mode : {Relay::Mode::kStream, Relay::Mode::kWhole}) {
        ASSERT_EQ(Join(Deliver(mode, request, output, split)), Join(whole));
      }
    }
  }
  EXPECT_GT(calls, 100);
}

}  // namespace
}  // namespace kdtree
