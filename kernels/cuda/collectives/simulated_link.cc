#include "kernels/cuda/collectives/simulated_link.h"

#include <functional>
#include <utility>

#include "base/status.h"
#include "kernels/cuda/collectives/choice.h"
#include "kernels/cuda/collectives/idle.h"
#include "kernels/cuda/collectives/long_sums.h"
#include "kernels/cuda/collectives/peers.h"

namespace kdtree::cuda {
namespace {

constexpr int kRanks = 8;
constexpr int kOneShotRows = 4;

// What NCCL's kernel keeps from the rank's own.
constexpr Grid kLikeNccl = {
    .blocks = dim3(16), .threads = 640, .shared_bytes = kMaxSharedBytes};

class SimulatedLink final : public GpuCollective {
 public:
  SimulatedLink(Queue& queue, std::unique_ptr<Peers> mirror,
                CudaOptions::LinkTime link)
      : queue_(queue),
        mirror_(std::move(mirror)),
        link_(std::move(link)),
        long_sums_(queue, std::bind_front(&SimulatedLink::LongSum, this)) {}

  int ranks() const override { return 1; }

  void AllReduceAddNorm(const AddNormParams& params) override {
    if (params.rows > kSameBitsRows) return long_sums_.AllReduceAddNorm(params);
    mirror_->set_shots(params.rows <= kOneShotRows ? Shots::kOne : Shots::kTwo);
    mirror_->AllReduceAddNorm(params);
    Idle(queue_, {.blocks = dim3(1), .threads = 32},
         link_(sizeof(Bf16) * params.rows * params.width));
  }

  void CatchUp() override { long_sums_.CatchUp(); }

  double LagSeconds(int rows) const override {
    return link_(sizeof(Bf16) * rows * kKimiWidth) * 1e-6;
  }

  void AllGather(const void* mine, void* all, size_t bytes) override {
    queue_.Note(
        cudaMemcpyAsync(all, mine, bytes, cudaMemcpyDefault, queue_.stream()));
  }

  void AllToAll(const void* sent, void* received, size_t bytes) override {
    mirror_->AllToAll(sent, received, bytes);
  }

  absl::Status Health() override { return mirror_->Health(); }

 private:
  // The copy stands for the writing of the result.
  void LongSum(Queue& queue, const Bf16* mine, Bf16* sums, size_t count) const {
    const size_t bytes = sizeof(Bf16) * count;
    Idle(queue, kLikeNccl, link_(bytes));
    if (mine != sums)
      queue.Note(cudaMemcpyAsync(sums, mine, bytes, cudaMemcpyDefault,
                                 queue.stream()));
  }

  Queue& queue_;
  std::unique_ptr<Peers> mirror_;
  CudaOptions::LinkTime link_;
  LongSums long_sums_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GpuCollective>> SimulateLink(
    Backend& backend, Queue& queue, const CudaOptions::LinkTime& link) {
  ASSIGN_OR_RETURN(auto mirror, Peers::Mirror(backend, queue, kRanks));
  return std::make_unique<SimulatedLink>(queue, std::move(mirror), link);
}

}  // namespace kdtree::cuda
