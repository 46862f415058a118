// One rank's share of the KV that is kept in host memory.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/shard.h"
#include "engine/step/layout.h"
#include "engine/step/plan.h"
#include "kernels/backend.h"

namespace kdtree {

// The drafter's KV differs by rank, so each keeps its own. The latent is the
// same on all, so each keeps a few tokens of every page, and they gather the
// rest when it comes back. The latent is thus held once, and yet no rank
// touches another's host memory: they may be on different machines. A latent
// cache that is dealt out has nothing to gather.
//
// Copies have a queue of their own. The gather stays in the step's: two
// collectives at once could each hold the room that the other's peer waits for.
class HostTier {
 public:
  static size_t PageBytes(const Backend& backend, const RequestState& state,
                          Shard shard);
  // Of device memory, through which pages pass.
  static size_t StagingBytes(const Backend& backend, const RequestState& state,
                             Shard shard);

  // `backend` must outlive the result.
  static absl::StatusOr<HostTier> Allocate(Backend& backend,
                                           const RequestState& state,
                                           Shard shard, int pages);

  // The plan's copies run beside the ops that are enqueued between these two.
  // Finish is collective.
  void Start(const StepPlan& plan);
  void Finish(const StepPlan& plan);

 private:
  // How one model's pages are kept: each is cut into `parts`, one to a rank.
  struct Shelf {
    KvPool pool;
    int parts = 1;
    int part = 0;
    size_t bytes = 0;             // Of a part.
    std::byte* stored = nullptr;  // By host page.
  };

  static std::vector<Shelf> Shelves(const Backend& backend,
                                    const RequestState& state, Shard shard);
  MovePagesParams BatchOf(const Shelf& shelf,
                          std::span<const PageMove> moves) const;

  explicit HostTier(Backend& backend)
      : backend_(&backend), queue_(backend.OpenCopyQueue()) {}

  void Move(std::vector<PageMove> moves, bool to_pool);
  void CopyStaged(const Shelf& shelf, std::span<const PageMove> moves,
                  bool to_pool);
  void Gather(const Shelf& shelf, std::span<const PageMove> moves);

  Backend* backend_;
  std::unique_ptr<CopyQueue> queue_;
  std::vector<Shelf> shelves_;
  Buffer pages_ = {nullptr, nullptr};  // Pinned.
  // This rank's parts of a batch of pages, then those of all ranks.
  Buffer staging_ = {nullptr, nullptr};
};

}  // namespace kdtree
