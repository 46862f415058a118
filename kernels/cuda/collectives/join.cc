#include "kernels/cuda/collectives/join.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "kernels/cuda/collectives/choice.h"
#include "kernels/cuda/collectives/host_settings.h"
#include "kernels/cuda/collectives/meeting.h"
#include "kernels/cuda/collectives/nccl.h"
#include "kernels/cuda/collectives/peers.h"
#include "kernels/cuda/collectives/probe.h"

namespace kdtree::cuda {
namespace {

using Sharing = CudaOptions::Sharing;

// Sends each call the way that was chosen for its size.
class Router final : public GpuCollective {
 public:
  // Either may be null, if no timing chooses it.
  Router(std::unique_ptr<Peers> peers, std::unique_ptr<GpuCollective> nccl,
         std::vector<Timing> timings)
      : peers_(std::move(peers)),
        nccl_(std::move(nccl)),
        timings_(std::move(timings)) {}

  int ranks() const override {
    return nccl_ ? nccl_->ranks() : peers_->ranks();
  }

  void AllReduceAddNorm(const AddNormParams& params) override {
    const Method method = MethodFor(params.rows);
    if (method == Method::kNccl) return nccl_->AllReduceAddNorm(params);
    peers_->set_shots(method == Method::kOneShot ? Shots::kOne : Shots::kTwo);
    peers_->AllReduceAddNorm(params);
  }

  void CatchUp() override {
    if (nccl_) nccl_->CatchUp();
  }

  // From the largest sum that was timed, whose values were twice as wide.
  double LagSeconds(int rows) const override {
    double seconds = 0;
    for (const Timing& timing : timings_) {
      if (timing.nccl != Timing::kUntimed)
        seconds = timing.nccl * 1e-6 * rows / timing.rows / 2;
    }
    return seconds;
  }

  // Our gather loads the links as a one-shot sum of as many bytes does.
  void AllGather(const void* mine, void* all, size_t bytes) override {
    const auto rows =
        static_cast<int>(CeilDiv(bytes, kKimiWidth * sizeof(Bf16)));
    if (nccl_ && MethodFor(rows) != Method::kOneShot) {
      return nccl_->AllGather(mine, all, bytes);
    }
    peers_->AllGather(mine, all, bytes);
  }

  // Each part has one place to go, so there is no better way than to write it.
  void AllToAll(const void* sent, void* received, size_t bytes) override {
    peers_ ? peers_->AllToAll(sent, received, bytes)
           : nccl_->AllToAll(sent, received, bytes);
  }

  absl::Status Health() override {
    if (peers_) RETURN_IF_ERROR(peers_->Health());
    return nccl_ ? nccl_->Health() : absl::OkStatus();
  }

  void Abort() override {
    if (nccl_) nccl_->Abort();
  }

 private:
  Method MethodFor(int rows) const {
    const auto at = std::ranges::lower_bound(timings_, rows, {}, &Timing::rows);
    if (at != timings_.end()) return at->chosen;
    return nccl_ ? Method::kNccl : Method::kTwoShots;
  }

  std::unique_ptr<Peers> peers_;
  std::unique_ptr<GpuCollective> nccl_;
  std::vector<Timing> timings_;
};

class Joiner {
 public:
  Joiner(Backend& backend, Queue& queue, Meeting& meeting,
         const CudaOptions& options)
      : backend_(backend),
        queue_(queue),
        options_(options),
        meeting_(meeting) {}

  absl::StatusOr<Joined> Join() {
    RETURN_IF_ERROR(ReportHostSettings());
    const int rounds = options_.sharing == Sharing::kProcesses ? 3 : 31;
    ASSIGN_OR_RETURN(Probe probe, Probe::Make(backend_, meeting_, rounds));
    if (options_.sharing == Sharing::kThreads) {
      RETURN_IF_ERROR(ConnectPeers());
      RETURN_IF_ERROR(VerifyPeers(probe).status());
    } else {
      const PeerMemory peer_memory = TryPeers(probe);
      ASSIGN_OR_RETURN(nccl_, ConnectNccl(backend_, queue_, meeting_, options_,
                                          peer_memory));
      RETURN_IF_ERROR(VerifyNccl(probe));
    }
    ASSIGN_OR_RETURN(std::vector<Timing> timings, TimeAndChoose(probe));
    Report(spdlog::level::info,
           absl::StrCat("all-reduce over ", meeting_.ranks(),
                        " ranks, in microseconds",
                        nccl_ ? ", with " + DescribeNccl() : "", ":\n",
                        Describe(timings)));
    if (peers_) peers_->set_patience(options_.wait_limit / 2);
    return Joined{std::make_unique<Router>(std::move(peers_), std::move(nccl_),
                                           std::move(timings)),
                  std::move(report_)};
  }

 private:
  bool shared() const { return options_.sharing != Sharing::kNone; }

  // Ranks that take turns on one GPU would spend long on every size.
  std::vector<int> Sizes() const {
    if (shared()) return {2, 20};
    return {1, 2, 4, 8, 16, 32, 64, 128, kSameBitsRows};
  }

  int TimedCalls() const { return shared() ? 1 : 50; }

  void Report(spdlog::level::level_enum level, const std::string& text) {
    for (const auto line : absl::StrSplit(text, '\n', absl::SkipEmpty())) {
      if (meeting_.rank() == 0) spdlog::log(level, "{}", std::string(line));
      absl::StrAppend(&report_, line, "\n");
    }
  }

  // Comes first, because these settings can hang what follows.
  absl::Status ReportHostSettings() {
    if (shared()) return absl::OkStatus();
    std::array<char, 32> address = {};
    queue_.Note(cudaDeviceGetPCIBusId(address.data(), address.size(),
                                      queue_.gpu().device));
    const std::vector<std::string> mine =
        HarmfulHostSettings(address.data(), backend_.memory().total);
    ASSIGN_OR_RETURN(const auto all,
                     meeting_.GatherText(absl::StrJoin(mine, "\n")));
    const std::set<std::string> distinct =
        absl::StrSplit(absl::StrJoin(all, "\n"), '\n', absl::SkipEmpty());
    for (const std::string& setting : distinct) {
      Report(spdlog::level::warn, "if the GPUs talk over PCIe: " + setting);
    }
    return absl::OkStatus();
  }

  absl::Status ConnectPeers() {
    ASSIGN_OR_RETURN(peers_,
                     Peers::Connect(backend_, queue_, meeting_,
                                    options_.sharing == Sharing::kThreads));
    return absl::OkStatus();
  }

  absl::StatusOr<PeerMemory> VerifyPeers(Probe& probe) {
    for (const int rows : Sizes()) {
      for (const Shots shots : {Shots::kOne, Shots::kTwo}) {
        peers_->set_shots(shots);
        RETURN_IF_ERROR(probe.Verify(*peers_, rows));
      }
    }
    RETURN_IF_ERROR(probe.VerifyAllToAll(*peers_));
    Timing largest = {.rows = Sizes().back()};
    ASSIGN_OR_RETURN(largest.two_shots,
                     probe.Time(*peers_, largest.rows, TimedCalls()));
    return JudgeSpeed(largest, meeting_.ranks());
  }

  absl::Status VerifyNccl(Probe& probe) {
    for (const int rows : Sizes()) RETURN_IF_ERROR(probe.Verify(*nccl_, rows));
    if (peers_ || !options_.all_to_all) return absl::OkStatus();
    // Its buffers can take a gigabyte, which the memory plan must find gone.
    return probe.VerifyAllToAll(*nccl_);
  }

  // Leaves `peers_` null unless they work.
  PeerMemory TryPeers(Probe& probe) {
    if (options_.disable_custom_all_reduce || !options_.one_machine) {
      Report(spdlog::level::info,
             options_.one_machine ? "the custom all-reduce is disabled"
                                  : "the custom all-reduce needs one machine");
      return PeerMemory::kUnproven;
    }
    const absl::Status mapped = ConnectPeers();
    const absl::StatusOr<PeerMemory> found =
        mapped.ok() ? VerifyPeers(probe) : mapped;
    if (found.ok()) return *found;
    peers_ = nullptr;
    Report(spdlog::level::warn,
           absl::StrCat("the custom all-reduce does not work here, so NCCL ",
                        mapped.ok() ? "sums through host memory: " : "sums: ",
                        found.status().message()));
    return mapped.ok() ? PeerMemory::kBroken : PeerMemory::kUnproven;
  }

  absl::StatusOr<double> MemorySpeed() {
    int kilohertz = 0;
    int bits = 0;
    const int device = queue_.gpu().device;
    queue_.Note(
        cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device));
    queue_.Note(
        cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, device));
    ASSIGN_OR_RETURN(const auto all,
                     meeting_.Gather(2e3 * kilohertz * bits / 8));
    return std::ranges::min(all);
  }

  absl::StatusOr<std::vector<Timing>> TimeAndChoose(Probe& probe) {
    const int calls = TimedCalls();
    ASSIGN_OR_RETURN(const double memory_speed, MemorySpeed());
    std::vector<Timing> timings;
    bool one_shot_leads = true;  // Once behind, it only falls further.
    for (const int rows : Sizes()) {
      Timing& timing = timings.emplace_back(Timing{.rows = rows});
      if (peers_ && one_shot_leads) {
        peers_->set_shots(Shots::kOne);
        ASSIGN_OR_RETURN(timing.one_shot, probe.Time(*peers_, rows, calls));
      }
      if (peers_) {
        peers_->set_shots(Shots::kTwo);
        ASSIGN_OR_RETURN(timing.two_shots, probe.Time(*peers_, rows, calls));
      }
      if (nccl_) {
        ASSIGN_OR_RETURN(timing.nccl, probe.Time(*nccl_, rows, calls));
      }
      one_shot_leads = timing.one_shot < 1.5 * timing.two_shots;
      timing.chosen = Choose(timing, meeting_.ranks(), memory_speed);
    }
    // On one GPU the times say nothing, and tests want both forms.
    if (shared() && peers_) {
      timings.front().chosen = Method::kOneShot;
      timings.back().chosen = Method::kTwoShots;
      timings.push_back({.rows = kSameBitsRows, .chosen = Method::kTwoShots});
    }
    return timings;
  }

  Backend& backend_;
  Queue& queue_;
  const CudaOptions& options_;
  Meeting& meeting_;
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<GpuCollective> nccl_;
  std::string report_;
};

}  // namespace

absl::StatusOr<Joined> JoinRanks(Backend& backend, Queue& queue,
                                 Meeting& meeting, const CudaOptions& options) {
  absl::StatusOr<Joined> joined =
      Joiner(backend, queue, meeting, options).Join();
  if (joined.ok()) return joined;
  return absl::UnavailableError(
      absl::StrCat("the GPUs could not be joined: ", joined.status().message(),
                   kJoinAdvice));
}

}  // namespace kdtree::cuda
