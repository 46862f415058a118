#include "kernels/cpu/backend.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/parallel.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/random_weights.h"

namespace kdtree {
namespace cpu {
namespace {

// Runs its work as late as it may, so that a missing Join shows.
class LateQueue final : public CopyQueue {
 public:
  explicit LateQueue(Backend& backend) : backend_(backend) {}

  void Fork() override {}

  void Join() override {
    for (const auto& run : std::exchange(work_, {})) run();
  }

  void Copy(void* to, const void* from, size_t bytes) override {
    work_.emplace_back([=, this] { backend_.Copy(to, from, bytes); });
  }

  void MovePages(const MovePagesParams& params) override {
    work_.emplace_back([=, this] { backend_.MovePages(params); });
  }

 private:
  Backend& backend_;
  std::vector<std::function<void()>> work_;
};

}  // namespace

// Unlike sysinfo(), MemAvailable counts the page cache, which a checkpoint that
// was just read has filled. Neither knows a container's limit.
MemoryInfo CpuBackend::memory() const {
  MemoryInfo info;
  std::ifstream meminfo("/proc/meminfo");
  std::string key;
  size_t kibibytes = 0;
  while (meminfo >> key >> kibibytes) {
    if (key == "MemAvailable:") info.free = kibibytes * 1024;
    if (key == "MemTotal:") info.total = kibibytes * 1024;
    meminfo.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  for (const char* path : {"/sys/fs/cgroup/memory.max",
                           "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (size_t limit = 0; std::ifstream(path) >> limit) {
      info = {std::min(info.free, limit), std::min(info.total, limit)};
    }
  }
  return info;
}

absl::StatusOr<Buffer> CpuBackend::Allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, /*alignment=*/256, bytes) != 0) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot allocate %d bytes of host memory; %d are free",
                        bytes, memory().free));
  }
  return Buffer(static_cast<std::byte*>(data),
                [](std::byte* owned) { std::free(owned); });
}

absl::StatusOr<Buffer> CpuBackend::AllocatePinned(size_t bytes) {
  return Allocate(bytes);
}

void CpuBackend::Copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

std::unique_ptr<CopyQueue> CpuBackend::OpenCopyQueue() {
  return std::make_unique<LateQueue>(*this);
}

Backend::Mark CpuBackend::PlaceMark() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

double CpuBackend::Seconds(Mark from, Mark to) {
  const std::chrono::steady_clock::duration ticks(to - from);
  return std::chrono::duration<double>(ticks).count();
}

void CpuBackend::FillRandom(const FillRandomParams& params) {
  ParallelRanges(params.count, /*work=*/30, [&](size_t first, size_t end) {
    for (size_t i = first; i < end; ++i) {
      if (params.kind == FillRandomParams::Kind::kBits) {
        static_cast<uint32_t*>(params.out)[i] = RandomBits(params.seed, i);
      } else if (params.kind == FillRandomParams::Kind::kRows) {
        static_cast<uint32_t*>(params.out)[i] = RandomRowWord(params, i);
      } else {
        static_cast<Bf16*>(params.out)[i] = ToBf16(std::fma(
            params.radius, RandomUniform(params.seed, i), params.center));
      }
    }
  });
}

}  // namespace cpu

std::unique_ptr<Backend> MakeCpuBackend(
    std::unique_ptr<Collective> collective) {
  return std::make_unique<cpu::CpuBackend>(std::move(collective));
}

}  // namespace kdtree
