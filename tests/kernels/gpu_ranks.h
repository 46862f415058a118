#pragma once

#include <chrono>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/cuda/backend.h"
#include "tests/kernels/thread_rendezvous.h"
#include "tests/testing.h"

namespace kdtree {

// Ranks that are threads deadlock if their streams share a hardware queue, or
// if one loads a kernel while another's waits for it. CUDA reads these once, so
// they are set before main.
inline const bool kReadyForGpuRanks =
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/1) == 0 &&
    setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/1) == 0;

// Calls `run` once for each of several ranks of one GPU, on a thread of its
// own. No rank may allocate or free while another has a collective under way.
inline void OnGpuRanks(
    int ranks, const std::function<void(Backend&, Rendezvous&)>& run,
    std::chrono::milliseconds wait_limit = std::chrono::seconds(20)) {
  const auto rendezvous = MakeThreadRendezvous(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      ASSERT_OK_AND_ASSIGN(
          const auto backend,
          MakeCudaBackend({.rendezvous = rendezvous[rank].get(),
                           .sharing = CudaOptions::Sharing::kThreads,
                           .wait_limit = wait_limit}));
      run(*backend, *rendezvous[rank]);
    });
  }
}

}  // namespace kdtree

#define SKIP_WITHOUT_GPU()          \
  if (!::kdtree::HasNvidiaDriver()) \
  GTEST_SKIP() << "this machine has no NVIDIA driver"
