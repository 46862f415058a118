#include "server/lifecycle.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "tests/server/fake_engine.h"
#include "tests/testing.h"

namespace kdtree {
namespace {

using ::testing::ExitedWithCode;
using Started = absl::StatusOr<std::unique_ptr<Engine>>;

// Each case runs the daemon in a fresh process, with an engine from `start`.
class LifecycleDeathTest : public testing::Test {
 protected:
  LifecycleDeathTest() { testing::GTEST_FLAG(death_test_style) = "threadsafe"; }

  static void Serve(const StartEngine& start) {
    alarm(60);  // A hang fails the test.
    std::exit(RunServer({.grpc = {.port = 0}, .openai = {.http = {.port = 0}}},
                        start));
  }
};

TEST_F(LifecycleDeathTest, Scenario5_8_ASignalWhileLoadingEndsItAtOnce) {
  for (const int signal : {SIGTERM, SIGINT}) {
    const auto load_forever = [signal](const EngineOptions&) -> Started {
      kill(getpid(), signal);
      while (true) pause();
    };
    EXPECT_EXIT(Serve(load_forever), ExitedWithCode(kExitStopped),
                "stopped while loading");
  }
}

TEST_F(LifecycleDeathTest, AFailedLoadExitsNonZeroWithItsCause) {
  const auto fail = [](const EngineOptions&) -> Started {
    return absl::NotFoundError("no shard {3}");
  };
  EXPECT_EXIT(Serve(fail), ExitedWithCode(kExitBadSetup),
              R"(listening on .*no shard \{3\})");
  const auto lack_memory = [](const EngineOptions&) -> Started {
    return absl::ResourceExhaustedError("out of memory");
  };
  EXPECT_EXIT(Serve(lack_memory), ExitedWithCode(kExitFailed), "out of memory");
}

TEST_F(LifecycleDeathTest, Scenario5_1_AFailedEngineExitsNonZeroWithItsCause) {
  const auto break_down = [](const EngineOptions&) -> Started {
    auto engine = std::make_unique<FakeEngine>();
    engine->Break(absl::InternalError("the device fell over"));
    return engine;
  };
  EXPECT_EXIT(Serve(break_down), ExitedWithCode(kExitFailed),
              "the engine failed: the device fell over");
}

TEST_F(LifecycleDeathTest, Scenario5_2_AStuckSchedulerExitsNonZero) {
  const auto never_step = [](const EngineOptions&) -> Started {
    auto engine = std::make_unique<FakeEngine>();
    engine->SetWaitingRequests(1);
    return engine;
  };
  EXPECT_EXIT(Serve(never_step), ExitedWithCode(kExitFailed),
              "the scheduler has finished no step in 2 s");
}

}  // namespace
}  // namespace kdtree
