// The GPU's stream, memory, graphs and errors.

#include "kernels/cuda/backend.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/collectives/join.h"
#include "kernels/cuda/collectives/meeting.h"
#include "kernels/cuda/collectives/simulated_link.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/expert_shape.h"
#include "kernels/cuda/settle.h"
#include "kernels/cuda/side_queue.h"

namespace kdtree {
namespace cuda {
namespace {

// Ranks load their weights at very different speeds, and one that dies is
// noticed without a deadline.
constexpr std::chrono::hours kLoadingLimit(2);

class CudaBackend final : public CudaOps {
 public:
  // Takes ownership of the queue's stream.
  CudaBackend(std::string name, Queue work, CudaOptions options)
      : CudaOps(work), name_(std::move(name)), options_(std::move(options)) {
    if (options_.rendezvous != nullptr)
      meeting_.emplace(*options_.rendezvous, options_.start_limit);
    for (cudaEvent_t& event : marks_) queue().Note(cudaEventCreate(&event));
  }

  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    Finish().IgnoreError();
    collective_ = nullptr;
    if (blas_ != nullptr) cublasDestroy(blas_);
    for (cudaEvent_t event : marks_) cudaEventDestroy(event);
    cudaStreamDestroy(queue().stream());
  }

  // Joins the other ranks, real or simulated.
  absl::Status Connect() {
    if (meeting_) {
      ASSIGN_OR_RETURN(Joined joined,
                       JoinRanks(*this, queue(), *meeting_, options_));
      collective_ = std::move(joined.collective);
      links_ = std::move(joined.report);
    } else if (options_.simulated_link) {
      ASSIGN_OR_RETURN(collective_,
                       SimulateLink(*this, queue(), options_.simulated_link));
    }
    UseCollective(collective_.get());
    return absl::OkStatus();
  }

  std::string name() const override { return name_; }

  MemoryInfo memory() const override {
    MemoryInfo info;
    cudaSetDevice(gpu().device);
    cudaMemGetInfo(&info.free, &info.total);
    return info;
  }

  size_t real_size() const override { return sizeof(Bf16); }

  size_t ExpertBytes(const ExpertBank& bank) const override {
    return cuda::ExpertBytes(bank);
  }

  size_t ScratchBytes(const OpLimits& limits) const override {
    return Workspace(limits, gpu(), ranks(), nullptr).bytes;
  }

  absl::Status Reserve(const OpLimits& limits) override {
    ASSIGN_OR_RETURN(scratch_, Allocate(ScratchBytes(limits)));
    const Workspace workspace(limits, gpu(), ranks(), scratch_.get());
    queue().Note(cudaMemsetAsync(scratch_.get(), 0, workspace.zeroed_bytes,
                                 queue().stream()));
    // By default cuBLAS may add the parts of a split sum in BF16.
    if (cublasCreate(&blas_) != CUBLAS_STATUS_SUCCESS ||
        cublasSetStream(blas_, queue().stream()) != CUBLAS_STATUS_SUCCESS ||
        cublasSetWorkspace(blas_, workspace.blas, Workspace::kBlasBytes) !=
            CUBLAS_STATUS_SUCCESS ||
        cublasSetMathMode(blas_,
                          CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) !=
            CUBLAS_STATUS_SUCCESS) {
      return absl::InternalError("cuBLAS failed to start");
    }
    UseWorkspace(workspace, blas_);
    return Finish();
  }

  absl::StatusOr<Buffer> Allocate(size_t bytes) override {
    queue().MakeCurrent();
    void* memory = nullptr;
    RETURN_IF_ERROR(Check(cudaMalloc(&memory, bytes),
                          absl::StrCat("allocate ", bytes, " bytes")));
    return Buffer(static_cast<std::byte*>(memory),
                  [](std::byte* data) { cudaFree(data); });
  }

  absl::StatusOr<Buffer> AllocatePinned(size_t bytes) override {
    queue().MakeCurrent();
    void* memory = nullptr;
    RETURN_IF_ERROR(Check(cudaMallocHost(&memory, bytes),
                          absl::StrCat("pin ", bytes, " bytes")));
    return Buffer(static_cast<std::byte*>(memory),
                  [](std::byte* data) { cudaFreeHost(data); });
  }

  void Copy(void* to, const void* from, size_t bytes) override {
    queue().Note(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
  }

  std::unique_ptr<CopyQueue> OpenCopyQueue() override {
    return std::make_unique<SideQueue>(queue());
  }

  bool has_graphs() const override { return true; }

  // No rank may launch a graph while another still prepares its own.
  absl::StatusOr<std::function<void()>> Record(
      std::function<void()> enqueue) override {
    const absl::StatusOr<Graph> graph = Capture(enqueue);
    RETURN_IF_ERROR(meeting_ ? meeting_->Agree(graph.status())
                             : graph.status());
    return [this, owned = *graph] {
      queue().Note(cudaGraphLaunch(owned.get(), stream()));
    };
  }

  Mark PlaceMark() override {
    queue().Note(cudaEventRecord(marks_[next_mark_ % kOpenMarks], stream()));
    return next_mark_++;
  }

  absl::Status Wait(Mark mark) override {
    const auto deadline =
        std::chrono::steady_clock::now() + options_.wait_limit;
    queue().MakeCurrent();
    while (failure_.ok()) {
      const cudaError_t state = cudaEventQuery(marks_[mark % kOpenMarks]);
      if (state != cudaErrorNotReady) queue().Note(state);
      failure_ = Health("run its work");
      if (state != cudaErrorNotReady) break;
      if (std::chrono::steady_clock::now() > deadline) {
        failure_.Update(absl::DeadlineExceededError(
            absl::StrCat(name_, " did not finish its work in ",
                         options_.wait_limit.count(), " ms")));
        // Said now, because freeing memory waits for a kernel that is stuck.
        spdlog::warn("{}", std::string(failure_.message()));
      }
      std::this_thread::yield();
    }
    if (!failure_.ok() && collective_) collective_->Abort();
    return failure_;
  }

  double Seconds(Mark from, Mark to) override {
    float milliseconds = 0;
    queue().Note(cudaEventElapsedTime(&milliseconds, marks_[from % kOpenMarks],
                                      marks_[to % kOpenMarks]));
    return milliseconds / 1000.0;
  }

  absl::Status AwaitPeers() override {
    if (!meeting_) return absl::OkStatus();
    return options_.rendezvous->AllGather("", kLoadingLimit).status();
  }

  std::string DescribeLinks() const override { return links_; }

 private:
  using Graph = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;

  int ranks() const { return collective_ ? collective_->ranks() : 1; }

  cudaStream_t stream() {
    queue().MakeCurrent();
    return queue().stream();
  }

  absl::Status Health(const char* doing) {
    if (queue().error() != cudaSuccess) return Check(queue().error(), doing);
    return collective_ ? collective_->Health() : absl::OkStatus();
  }

  absl::StatusOr<Graph> Capture(const std::function<void()>& enqueue) {
    RETURN_IF_ERROR(Check(
        cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal),
        "start a graph"));
    enqueue();
    cudaGraph_t graph = nullptr;
    queue().Note(cudaStreamEndCapture(stream(), &graph));
    const std::shared_ptr<void> captured(graph, cudaGraphDestroy);
    RETURN_IF_ERROR(Health("record a graph"));
    cudaGraphExec_t executable = nullptr;
    RETURN_IF_ERROR(Check(cudaGraphInstantiate(&executable, graph, 0),
                          "instantiate a graph"));
    Graph owned(executable, cudaGraphExecDestroy);
    RETURN_IF_ERROR(
        Check(cudaGraphUpload(executable, stream()), "upload a graph"));
    return owned;
  }

  std::string name_;
  CudaOptions options_;
  std::optional<Meeting> meeting_;  // Absent for a rank that is alone.
  std::unique_ptr<GpuCollective> collective_;
  std::string links_;
  absl::Status failure_;
  std::array<cudaEvent_t, kOpenMarks> marks_ = {};
  Mark next_mark_ = 0;
  cublasHandle_t blas_ = nullptr;
  Buffer scratch_ = {nullptr, nullptr};
};

// The same on every rank, because the order of some sums depends on it.
absl::StatusOr<int> AllowanceOfMultiprocessors(int present,
                                               const CudaOptions& options) {
  if (options.rendezvous == nullptr) return present;
  Meeting meeting(*options.rendezvous, options.start_limit);
  ASSIGN_OR_RETURN(const std::vector<int> all, meeting.Gather(present));
  const bool divided = options.sharing == CudaOptions::Sharing::kThreads;
  return std::ranges::min(all) / (divided ? meeting.ranks() : 1);
}

float BytesPerCycle(int index, const cudaDeviceProp& device) {
  int memory_khz = 1;
  int core_khz = 1;
  cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index);
  cudaDeviceGetAttribute(&core_khz, cudaDevAttrClockRate, index);
  const int bytes_per_memory_cycle = 2 * device.memoryBusWidth / 8;
  return static_cast<float>(1.0 * bytes_per_memory_cycle * memory_khz /
                            core_khz);
}

absl::StatusOr<std::unique_ptr<Backend>> Open(const CudaOptions& options) {
  cudaDeviceProp device;
  RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&device, options.device),
                        CountGpus() == 0
                            ? "find a GPU (CUDA 13 needs driver 580 or later)"
                            : absl::StrCat("find GPU ", options.device)));
  Gpu gpu = {.shared_bytes = device.sharedMemPerMultiprocessor,
             .l2_bytes = static_cast<size_t>(device.l2CacheSize),
             .bytes_per_cycle = BytesPerCycle(options.device, device),
             .device = options.device,
             .overlap = options.overlap &&
                        options.sharing != CudaOptions::Sharing::kThreads};
  gpu.read_ahead = gpu.overlap && options.read_ahead;
  ASSIGN_OR_RETURN(
      gpu.multiprocessors,
      AllowanceOfMultiprocessors(device.multiProcessorCount, options));
  const std::string opening = absl::StrCat("open ", device.name);
  RETURN_IF_ERROR(Check(cudaSetDevice(options.device), opening));
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(Check(
      cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), opening));
  Queue queue(stream, gpu);
  Settle(queue);  // Fails if this build has no code for the GPU.
  auto backend = std::make_unique<CudaBackend>(device.name, queue, options);
  if (const absl::Status status = backend->Finish(); !status.ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot use ", device.name, " (sm_", device.major, device.minor,
        "); kdtree runs on Hopper and Blackwell, or with --device cpu. ",
        status.message()));
  }
  RETURN_IF_ERROR(backend->Connect());
  return backend;
}

}  // namespace
}  // namespace cuda

size_t ForecastGpuScratchBytes(const OpLimits& limits, int ranks) {
  // The RTX PRO 6000's. Other GPUs need nearly the same.
  const cuda::Gpu gpu = {.multiprocessors = 188, .shared_bytes = 100 << 10};
  return cuda::Workspace(limits, gpu, ranks, nullptr).bytes;
}

int CountGpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(
    const CudaOptions& options) {
  CudaOptions effective = options;
  // One rank has nobody to meet.
  if (options.rendezvous != nullptr && options.rendezvous->ranks() == 1)
    effective.rendezvous = nullptr;
  return cuda::Open(effective);
}

}  // namespace kdtree
