#include "kernels/cuda/collectives/nccl.h"

#include <nccl.h>

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/cuda/collectives/long_sums.h"
#include "kernels/cuda/residual.h"

namespace kdtree::cuda {
namespace {

using Sharing = CudaOptions::Sharing;

constexpr size_t kSumBytes = sizeof(float) * kSameBitsRows * kMaxWidth;

// NCCL takes these from the environment only.
void Configure(const CudaOptions& options, int rank, PeerMemory peer_memory) {
  const auto require = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), /*replace=*/1);
  };
  const auto prefer = [](const char* name, const char* value) {
    setenv(name, value, /*replace=*/0);
  };
  // Connecting at first use could stall, or run out of memory, while serving.
  require("NCCL_RUNTIME_CONNECT", "0");
  // Sampling gathers outside the graph, which may still be running.
  require("NCCL_GRAPH_MIXING_SUPPORT", "1");
  // A graph would register the whole allocation around each buffer with the
  // network card, and ours holds the weights and the cache.
  prefer("NCCL_GRAPH_REGISTER", "0");
  if (peer_memory == PeerMemory::kFast) {
    // Over PCIe, NCCL by itself goes through host memory between host bridges,
    // and may take two channels, which cannot fill a link.
    prefer("NCCL_P2P_LEVEL", "SYS");
    prefer("NCCL_MIN_NCHANNELS", "8");
  }
  if (peer_memory == PeerMemory::kBroken) require("NCCL_P2P_DISABLE", "1");
  if (options.one_machine || options.sharing != Sharing::kNone) {
    require("NCCL_SOCKET_IFNAME", "=lo");
    require("NCCL_NET", "Socket");
    require("NCCL_IB_DISABLE", "1");
    require("NCCL_RAS_ENABLE", "0");
    unsetenv("NCCL_COMM_ID");
  }
  // NCCL refuses two ranks on one GPU of one machine.
  if (options.sharing == Sharing::kProcesses) {
    require("NCCL_HOSTID", absl::StrCat("kdtree-rank-", rank));
  }
}

class Nccl final : public GpuCollective {
 public:
  Nccl(Queue& queue, int ranks, std::chrono::milliseconds limit, Buffer sums)
      : queue_(queue),
        ranks_(ranks),
        limit_(limit),
        sums_(std::move(sums)),
        long_sums_(queue, [this](Queue& on, const Bf16* mine, Bf16* all,
                                 size_t count) {
          AllReduce(on, mine, all, count, ncclBfloat16);
        }) {}

  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  // An orderly shutdown would wait for ranks that may be gone.
  ~Nccl() override { Abort(); }

  absl::Status Join(Meeting& meeting) {
    ncclUniqueId id = {};
    if (meeting.rank() == 0) Note(ncclGetUniqueId(&id));
    RETURN_IF_ERROR(meeting.Agree(failure_));
    ASSIGN_OR_RETURN(const auto ids, meeting.Gather(id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;  // Only such a communicator can be aborted safely.
    Call([&] {
      return ncclCommInitRankConfig(&comm_, ranks_, ids[0], meeting.rank(),
                                    &config);
    });
    return meeting.Agree(failure_);
  }

  // NCCL chooses its kernel by size, and loads each at first use.
  void WarmUp(size_t growth) {
    std::byte* data = sums_.get();
    queue_.Note(cudaMemsetAsync(data, 0, kSumBytes, queue_.stream()));
    for (size_t bytes = kSumBytes; bytes >= 512; bytes /= growth) {
      AllReduce(queue_, data, data, bytes / sizeof(float), ncclFloat32);
      AllReduce(queue_, data, data, bytes / sizeof(Bf16), ncclBfloat16);
      AllGather(data + kSumBytes / 2, data, bytes / 2 / ranks_);
    }
  }

  int ranks() const override { return ranks_; }

  void AllReduceAddNorm(const AddNormParams& params) override {
    if (params.rows > kSameBitsRows) return long_sums_.AllReduceAddNorm(params);
    auto* sums = reinterpret_cast<float*>(sums_.get());
    SumOwnTerms(queue_, params, sums);
    AllReduce(queue_, sums, sums,
              static_cast<size_t>(params.rows) * params.width, ncclFloat32);
    AddNormOfSums(queue_, params, sums);
  }

  void CatchUp() override { long_sums_.CatchUp(); }

  void AllGather(const void* mine, void* all, size_t bytes) override {
    Call([&] {
      return ncclAllGather(mine, all, bytes, ncclUint8, comm_, queue_.stream());
    });
  }

  // NCCL connects each pair of ranks, and allocates for it, at first use.
  void AllToAll(const void* sent, void* received, size_t bytes) override {
    Call([&] {
      return ncclAlltoAll(sent, received, bytes, ncclUint8, comm_,
                          queue_.stream());
    });
  }

  absl::Status Health() override {
    if (failure_.ok()) Note(State());
    return failure_;
  }

  // NCCL stops its kernels at once, but returns only when every graph that
  // holds one is gone. Hence the thread.
  void Abort() override {
    failure_.Update(absl::AbortedError("NCCL was stopped"));
    if (comm_ == nullptr) return;
    aborting_ = std::jthread(
        [device = queue_.gpu().device, comm = std::exchange(comm_, nullptr)] {
          cudaSetDevice(device);  // Or NCCL would open a context on GPU 0.
          ncclCommAbort(comm);
        });
  }

 private:
  void AllReduce(Queue& queue, const void* mine, void* sums, size_t count,
                 ncclDataType_t type) {
    Call([&] {
      return ncclAllReduce(mine, sums, count, type, ncclSum, comm_,
                           queue.stream());
    });
  }

  // Returns once NCCL has enqueued the work, which keeps the stream in order.
  template <typename Function>
  void Call(Function function) {
    if (!failure_.ok()) return;
    const auto deadline = std::chrono::steady_clock::now() + limit_;
    ncclResult_t result = function();
    // A communicator that is starting can say that it has succeeded.
    if (result == ncclSuccess) result = State();
    while (result == ncclInProgress &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
      result = State();
    }
    Note(result);
  }

  ncclResult_t State() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(comm_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  void Note(ncclResult_t result) {
    if (result == ncclSuccess) return;
    failure_.Update(result == ncclInProgress
                        ? absl::DeadlineExceededError(absl::StrCat(
                              "NCCL did not answer in ", limit_.count(), " ms"))
                        : absl::UnavailableError(absl::StrCat(
                              "NCCL failed: ", ncclGetErrorString(result), ". ",
                              ncclGetLastError(nullptr))));
  }

  Queue& queue_;
  int ranks_;
  std::chrono::milliseconds limit_;
  Buffer sums_;
  LongSums long_sums_;
  ncclComm_t comm_ = nullptr;
  absl::Status failure_;
  std::jthread aborting_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GpuCollective>> ConnectNccl(
    Backend& backend, Queue& queue, Meeting& meeting,
    const CudaOptions& options, PeerMemory peer_memory) {
  Configure(options, meeting.rank(), peer_memory);
  ASSIGN_OR_RETURN(Buffer sums, backend.Allocate(kSumBytes));
  auto nccl = std::make_unique<Nccl>(queue, meeting.ranks(), meeting.limit(),
                                     std::move(sums));
  RETURN_IF_ERROR(nccl->Join(meeting));
  // Processes that take turns on a GPU spend a long time on each call.
  nccl->WarmUp(/*growth=*/options.sharing == Sharing::kNone ? 2 : 4096);
  const absl::Status ran = backend.Finish();
  RETURN_IF_ERROR(nccl->Health());
  RETURN_IF_ERROR(ran);
  return nccl;
}

std::string DescribeNccl() {
  int code = 0;
  ncclGetVersion(&code);
  std::string text = absl::StrCat("NCCL ", code / 10000, ".", code / 100 % 100,
                                  ".", code % 100);
  for (const char* name :
       {"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_MIN_NCHANNELS"}) {
    if (const char* value = std::getenv(name))
      absl::StrAppend(&text, " ", name, "=", value);
  }
  return text;
}

}  // namespace kdtree::cuda
