// One rank's share of the KV that is kept in host memory.
#pragma once

#include <cstddef>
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

  // These enqueue the moves in order. Restore is collective.
  void Save(std::span<const PageMove> moves) const;
  void Restore(std::span<const PageMove> moves) const;

 private:
  // How one model's pages are kept: each is cut into `parts`, one to a rank.
  struct Shelf {
    KvPool pool;
    int parts = 1;
    int part = 0;
    size_t bytes = 0;   // Of a part.
    size_t offset = 0;  // Within a host page.
  };

  static std::vector<Shelf> Shelves(const Backend& backend,
                                    const RequestState& state, Shard shard);
  static MovePagesParams BatchOf(const Shelf& shelf,
                                 std::span<const PageMove> moves);

  explicit HostTier(Backend& backend) : backend_(&backend) {}

  std::byte* Stored(const Shelf& shelf, PageMove move) const {
    return pages_.get() + move.host_page * page_bytes_ + shelf.offset;
  }

  Backend* backend_;
  std::vector<Shelf> shelves_;
  size_t page_bytes_ = 0;
  Buffer pages_ = {nullptr, nullptr};  // Pinned.
  // This rank's parts of a batch of pages, then those of all ranks.
  Buffer staging_ = {nullptr, nullptr};
};

}  // namespace kdtree
