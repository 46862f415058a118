// The parts of joining GPUs that need none.

#include <array>
#include <chrono>
#include <string>
#include <thread>
#include <vector>

#include "kernels/cuda/collectives/choice.h"
#include "kernels/cuda/collectives/host_settings.h"
#include "kernels/cuda/collectives/meeting.h"
#include "tests/checkpoint/scratch_dir.h"
#include "tests/kernels/thread_rendezvous.h"
#include "tests/testing.h"

namespace kdtree::cuda {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(MeetingTest, GathersByRankAndAgreesOnAFailure) {
  const auto rendezvous = MakeThreadRendezvous(3);
  std::vector<std::jthread> threads(3);
  for (int rank = 0; rank < 3; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      Meeting meeting(*rendezvous[rank], std::chrono::minutes(1));
      for (int round = 0; round < 100; ++round) {
        ASSERT_OK_AND_ASSIGN(const auto all, meeting.Gather(round + rank));
        EXPECT_THAT(all, ElementsAre(round, round + 1, round + 2));
      }
      EXPECT_THAT(meeting.Agree(rank > 0 ? absl::InternalError("no memory")
                                         : absl::OkStatus()),
                  FailsWith("on rank 1, no memory"));
      ASSERT_OK(meeting.Agree(absl::OkStatus()));
    });
  }
}

TEST(MeetingTest, NamesARankThatNeverArrives) {
  const auto rendezvous = MakeThreadRendezvous(2);
  Meeting meeting(*rendezvous[0], std::chrono::milliseconds(1));
  EXPECT_THAT(meeting.Gather(0), FailsWith("rank 1 did not arrive"));
}

Method ChooseOnRtx(const Timing& timing) {
  return Choose(timing, /*ranks=*/8, /*bytes_per_second=*/1597e9);
}

TEST(ChoiceTest, TakesTheFasterOfOurForms) {
  EXPECT_EQ(ChooseOnRtx({1, 12, 16, 19}), Method::kOneShot);
  EXPECT_EQ(ChooseOnRtx({16, 74, 30, 37}), Method::kTwoShots);
  EXPECT_EQ(ChooseOnRtx({.rows = 16, .two_shots = 30}), Method::kTwoShots);
}

TEST(ChoiceTest, PaysUpToATwentiethOfAStepForTheSameBits) {
  // A step of one row takes 6 ms, and one of 128 rows 60 ms.
  EXPECT_EQ(ChooseOnRtx({1, 21, 30, 19}), Method::kOneShot);
  EXPECT_EQ(ChooseOnRtx({1, 23, 30, 19}), Method::kNccl);
  EXPECT_EQ(ChooseOnRtx({128, 900, 150, 130}), Method::kTwoShots);
  EXPECT_EQ(ChooseOnRtx({128, 900, 160, 130}), Method::kNccl);
}

TEST(ChoiceTest, FallsBackToNccl) {
  EXPECT_EQ(ChooseOnRtx({.rows = 1, .nccl = 500}), Method::kNccl);
}

TEST(ChoiceTest, TrustsPeerMemoryOnlyIfItBeatsHostMemory) {
  // Each of 8 ranks sends 6.4 MB: here at 36 GB/s, and at 5.
  EXPECT_EQ(JudgeSpeed({.rows = 256, .two_shots = 180}, 8), PeerMemory::kFast);
  EXPECT_EQ(JudgeSpeed({.rows = 256, .two_shots = 1300}, 8),
            PeerMemory::kUnproven);
}

TEST(ChoiceTest, PromisesTheSameBitsUpToTheFirstSizeThatNcclServes) {
  std::vector<Timing> timings = {
      {1, 12, 16, 19, Method::kOneShot},
      {8, Timing::kUntimed, 25, 30, Method::kTwoShots},
      {16, 90, 80, 37, Method::kNccl},
      {32, 99, 50, 60, Method::kTwoShots}};
  EXPECT_THAT(
      Describe(timings),
      HasSubstr("   8     112         -      25.0      30.0  two-shot"));
  EXPECT_THAT(Describe(timings), HasSubstr("step of up to 8 rows"));
  timings[0].chosen = Method::kNccl;
  EXPECT_THAT(Describe(timings), HasSubstr("can change a token"));
}

// A GPU of 64 GiB behind a bridge, as sysfs shows it.
std::vector<std::string> SettingsOfMachine(bool tuned) {
  const ScratchDir sysfs;
  const std::filesystem::path bridge = "devices/pci0000:00/0000:00:01.0";
  const std::filesystem::path gpu = bridge / "0000:1b:00.0";
  std::array<uint32_t, 1024> config = {};
  config[0x100 / 4] = 0x14810001;  // Error reporting; the next is at 0x148.
  config[0x148 / 4] = 0x0001000D;
  config[0x14C / 4] = tuned ? 0x0000001F : 0x001D001F;
  sysfs.Write(bridge / "config",
              {reinterpret_cast<char*>(config.data()), sizeof(config)});
  sysfs.Write(gpu / "iommu_group/type", tuned ? "identity\n" : "DMA-FQ\n");
  sysfs.Write(gpu / "resource",
              absl::StrCat("0x00000000f6000000 0x00000000f6ffffff 0x40200\n",
                           "0x0000002000000000 ",
                           tuned ? "0x0000002fffffffff" : "0x000000200fffffff",
                           " 0x14220c\n0x0 0x0 0x0\n"));
  sysfs.Write("module/nvidia_uvm/parameters/uvm_disable_hmm",
              tuned ? "Y\n" : "N\n");
  const std::filesystem::path devices = sysfs.path() / "bus/pci/devices";
  std::filesystem::create_directories(devices);
  std::filesystem::create_symlink(sysfs.path() / gpu, devices / gpu.filename());
  return HarmfulHostSettings("0000:1B:00.0", size_t{64} << 30, sysfs.path());
}

TEST(HostSettingsTest, NamesEachHarmfulSetting) {
  EXPECT_THAT(SettingsOfMachine(/*tuned=*/false),
              ElementsAre(HasSubstr("IOMMU"), HasSubstr("ACS"),
                          HasSubstr("BAR1"), HasSubstr("uvm_disable_hmm")));
}

TEST(HostSettingsTest, IsSilentOnATunedOrUnreadableMachine) {
  EXPECT_THAT(SettingsOfMachine(/*tuned=*/true), IsEmpty());
  EXPECT_THAT(HarmfulHostSettings("0000:1B:00.0", 1, ScratchDir().path()),
              IsEmpty());
}

}  // namespace
}  // namespace kdtree::cuda
