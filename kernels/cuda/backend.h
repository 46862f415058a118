// The CUDA back end. This header needs no CUDA, and links in every build.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/rendezvous.h"

namespace kdtree {

struct CudaOptions {
  // Ranks share a GPU only in tests.
  enum class Sharing : uint8_t {
    kNone,
    kProcesses,  // They take turns, and NCCL is told that each is a machine.
    kThreads,    // They divide its multiprocessors, and do without NCCL.
  };

  int device = 0;       // Among the visible GPUs.
  bool overlap = true;  // A kernel may start while the one before runs.
  // Null for a rank that works alone. Must outlive the back end.
  Rendezvous* rendezvous = nullptr;
  Sharing sharing = Sharing::kNone;
  // NCCL then listens on loopback only. Across machines it does every sum.
  bool one_machine = true;
  bool disable_custom_all_reduce = false;
  bool all_to_all = false;  // Steps will use it, as a dealt cache does.
  // For each stage of joining the other ranks.
  std::chrono::milliseconds start_limit = std::chrono::minutes(2);
  // For Backend::Wait. A kernel gives up on a peer after half as long.
  std::chrono::milliseconds wait_limit = std::chrono::minutes(1);

  // For benchmarks of one rank: makes each sum run as it would among eight, and
  // then wait for the microseconds that this gives for a message of `bytes`.
  using LinkTime = std::function<double(size_t bytes)>;
  LinkTime simulated_link;
  // For benchmarks: off, a dense product reads no weight before its input.
  bool read_ahead = true;
};

// Ends the error of ranks that cannot be joined.
inline constexpr char kJoinAdvice[] =
    ". If peer access is at fault, start with --disable-custom-all-reduce and "
    "NCCL_P2P_DISABLE=1";

// Whether the machine has an NVIDIA driver, usable by this build or not.
bool HasNvidiaDriver();

// Backend::ScratchBytes, with no GPU. A build without CUDA allows 1 GiB, which
// is more than the published models need with the default flags.
size_t ForecastGpuScratchBytes(const OpLimits& limits, int ranks);

// The visible GPUs; 0 if CUDA cannot be used. Takes no memory on any of them.
int CountGpus();

// For bug reports: the GPU, and the versions of its driver and of CUDA.
std::string DescribeGpu(int device);

// What ranks must have in common. Each routes a prompt's rows by itself, and
// cuBLAS gives the same bits only in one version, on one kind of GPU.
std::string GpuKind(int device);

// Fails, saying why, if the build has no CUDA or the GPU cannot run it. With a
// rendezvous it is collective: it joins the ranks and probes their links, and
// sets NCCL's environment variables, so no other thread may be reading any.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(
    const CudaOptions& options = {});

}  // namespace kdtree
