#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/collectives/exchange.h"
#include "kernels/cuda/collectives/gpu_collective.h"
#include "kernels/cuda/collectives/meeting.h"

namespace kdtree::cuda {

// Our own collectives, over the memory of the other GPUs of this machine.
class Peers final : public GpuCollective {
 public:
  // Collective: it fails on every rank or on none. `queue` is the back end's.
  static absl::StatusOr<std::unique_ptr<Peers>> Connect(Backend& backend,
                                                        Queue& queue,
                                                        Meeting& meeting,
                                                        bool one_process);

  // Does the work of the first of `ranks` ranks, but is its own every peer. The
  // sums mean nothing.
  static absl::StatusOr<std::unique_ptr<Peers>> Mirror(Backend& backend,
                                                       Queue& queue, int ranks);

  // Both apply to what is enqueued from now on.
  void set_shots(Shots shots) { shots_ = shots; }
  void set_patience(std::chrono::nanoseconds patience) {
    post_.patience_ns = patience.count();
  }

  int ranks() const override { return post_.ranks; }
  void AllReduceAddNorm(const AddNormParams& params) override;
  void AllGather(const void* mine, void* all, size_t bytes) override;
  void AllToAll(const void* sent, void* received, size_t bytes) override;
  absl::Status Health() override;

 private:
  Peers(Queue& queue, int rank, int ranks);

  absl::Status Allocate(Backend& backend, int inbox_count);
  absl::Status ShareAddresses(Meeting& meeting);
  absl::Status ShareHandles(Meeting& meeting);
  Mailbox* inboxes() const { return reinterpret_cast<Mailbox*>(memory_.get()); }

  Queue& queue_;
  Post post_;
  Shots shots_ = Shots::kOne;
  Buffer memory_ = {nullptr, nullptr};
  Buffer silence_ = {nullptr, nullptr};
  std::vector<Buffer> mapped_;  // Other processes' memory.
};

}  // namespace kdtree::cuda
