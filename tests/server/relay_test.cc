#include "server/request/relay.h"

#include <future>
#include <thread>

#include "server/limits.h"
#include "tests/server/fake_engine.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::ElementsAre;

class RelayTest : public testing::Test {
 protected:
  void Open(Relay::Mode mode) {
    relay_ = std::make_shared<Relay>(
        mode, sender_, [this](const absl::StatusOr<Delta>& delta) {
          EXPECT_NE(std::this_thread::get_id(), scheduler_);
          sent_.push_back(delta.ok() ? delta->text + (delta->finish ? "." : "")
                                     : std::string(delta.status().message()));
        });
  }

  void Start(Relay::Mode mode) {
    Open(mode);
    relay_->Start(engine_, {});
  }

  // All that the transport has been given: texts, with a full stop for the
  // finish, and error messages.
  std::vector<std::string> Sent() {
    std::promise<std::vector<std::string>> sent;
    sender_.Post([&] { sent.set_value(sent_); });
    return sent.get_future().get();
  }

  const std::thread::id scheduler_ = std::this_thread::get_id();
  FakeEngine engine_;
  std::vector<std::string> sent_;
  std::shared_ptr<Relay> relay_;
  WorkerPool sender_{1};
};

TEST_F(RelayTest, MergesDeltasWhileTheTransportIsBusy) {
  Start(Relay::Mode::kStream);
  engine_.Emit(0, TextDelta("a"));
  EXPECT_THAT(Sent(), ElementsAre("a"));
  engine_.Emit(0, TextDelta("b"));
  engine_.Emit(0, LastDelta("c"));
  EXPECT_THAT(Sent(), ElementsAre("a"));
  relay_->Sent();
  EXPECT_THAT(Sent(), ElementsAre("a", "bc."));
}

TEST_F(RelayTest, SendsAWholeAnswerOnceHoweverLong) {
  Start(Relay::Mode::kWhole);
  const std::string text(kMaxUnsentTokens, 'a');
  engine_.Emit(0, TextDelta(text));
  EXPECT_THAT(Sent(), ElementsAre());
  engine_.Emit(0, LastDelta("b"));
  EXPECT_THAT(Sent(), ElementsAre(text + "b."));
}

TEST_F(RelayTest, Scenario4_3_BoundsTheBuffer) {
  Start(Relay::Mode::kStream);
  engine_.Emit(0, TextDelta("a"));
  EXPECT_THAT(Sent(), ElementsAre("a"));
  engine_.Emit(0, TextDelta(std::string(kMaxUnsentTokens, 'b')));
  EXPECT_FALSE(relay_->ended());
  engine_.Emit(0, TextDelta("c"));
  EXPECT_EQ(engine_.AwaitCancel(0).code(),
            absl::StatusCode::kResourceExhausted);
  relay_->Sent();
  EXPECT_THAT(Sent(), ElementsAre("a", testing::HasSubstr("tokens behind")));
}

TEST_F(RelayTest, ACancelThatOvertakesSubmitStillReachesTheEngine) {
  Open(Relay::Mode::kStream);
  engine_.on_submit = [this](RequestId) {
    relay_->Cancel(absl::CancelledError("gone"));
  };
  relay_->Start(engine_, {});
  EXPECT_EQ(engine_.AwaitCancel(0), absl::CancelledError("gone"));
  EXPECT_THAT(Sent(), ElementsAre("gone"));
}

TEST_F(RelayTest, IgnoresACancelAfterTheFinish) {
  Start(Relay::Mode::kStream);
  engine_.Emit(0, LastDelta("a"));
  relay_->Cancel(absl::CancelledError("late"));
  EXPECT_THAT(Sent(), ElementsAre("a."));
}

TEST_F(RelayTest, IgnoresDeltasThatFollowACancel) {
  Start(Relay::Mode::kStream);
  relay_->Cancel(absl::CancelledError("gone"));
  relay_->OnDelta(LastDelta("a"));
  EXPECT_THAT(Sent(), ElementsAre("gone"));
}

}  // namespace
}  // namespace kdtree
