#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/collectives/meeting.h"

namespace kdtree::cuda {

// Tries collectives as a step uses them: at Kimi's width, in graphs, on all
// ranks at once. Every call is collective, and gives all ranks one answer.
class Probe {
 public:
  // For up to kSameBitsRows rows. Verify runs `rounds` sums back to back: three
  // use a payload twice, and more give a flag more chances to overtake one.
  static absl::StatusOr<Probe> Make(Backend& backend, Meeting& meeting,
                                    int rounds);

  // Fails unless every sum, norm and gathered byte is right.
  absl::Status Verify(GpuCollective& collective, int rows);

  // Outside any graph, so that it may be the first.
  absl::Status VerifyAllToAll(GpuCollective& collective);

  // Microseconds for each of `calls` sums in a row, on the slowest rank.
  absl::StatusOr<double> Time(GpuCollective& collective, int rows, int calls);

 private:
  Probe(Backend& backend, Meeting& meeting, int rounds)
      : backend_(backend), meeting_(meeting), rounds_(rounds) {}

  AddNormParams Params(int rows, int round) const;
  absl::Status Finish(GpuCollective& collective);
  absl::Status CheckSums(int rows);
  absl::Status CheckGathered(int first_term);

  template <typename T>
  absl::StatusOr<std::vector<T>> Download(const T* array, size_t count);

  Backend& backend_;
  Meeting& meeting_;
  int rounds_;
  std::vector<float> totals_;  // Of every rank's terms.
  Buffer memory_ = {nullptr, nullptr};
  Bf16* terms_ = nullptr;
  Bf16* gains_ = nullptr;
  Bf16* out_ = nullptr;
  Bf16* gathered_ = nullptr;
  float* residual_ = nullptr;
  int verified_ = 0;
};

}  // namespace kdtree::cuda
