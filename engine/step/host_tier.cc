#include "engine/step/host_tier.h"

#include <algorithm>

#include "base/check.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr size_t kBatch = MovePagesParams::kMostPages;

}  // namespace

size_t HostTier::PageBytes(const Backend& backend, const RequestState& state,
                           Shard shard) {
  const Shelf last = Shelves(backend, state, shard).back();
  return last.offset + last.bytes;
}

size_t HostTier::StagingBytes(const Backend& backend, const RequestState& state,
                              Shard shard) {
  size_t most = 0;
  for (const Shelf& shelf : Shelves(backend, state, shard)) {
    most =
        std::max(most, shelf.bytes * (shelf.parts > 1 ? shelf.parts + 1 : 1));
  }
  return kBatch * most;
}

absl::StatusOr<HostTier> HostTier::Allocate(Backend& backend,
                                            const RequestState& state,
                                            Shard shard, int pages) {
  HostTier tier(backend);
  tier.shelves_ = Shelves(backend, state, shard);
  tier.page_bytes_ = PageBytes(backend, state, shard);
  ASSIGN_OR_RETURN(tier.pages_,
                   backend.AllocatePinned(pages * tier.page_bytes_));
  ASSIGN_OR_RETURN(tier.staging_,
                   backend.Allocate(StagingBytes(backend, state, shard)));
  return tier;
}

void HostTier::Save(std::span<const PageMove> moves) const {
  std::byte* mine = staging_.get();
  for (const Shelf& shelf : shelves_) {
    for (size_t first = 0; first < moves.size(); first += kBatch) {
      MovePagesParams batch = BatchOf(shelf, moves.subspan(first));
      batch.first_part = shelf.part;
      batch.packed = reinterpret_cast<Real*>(mine);
      backend_->MovePages(batch);
      for (int i = 0; i < batch.count; ++i) {
        backend_->Copy(Stored(shelf, moves[first + i]), mine + i * shelf.bytes,
                       shelf.bytes);
      }
    }
  }
}

void HostTier::Restore(std::span<const PageMove> moves) const {
  std::byte* mine = staging_.get();
  for (const Shelf& shelf : shelves_) {
    std::byte* all = shelf.parts > 1 ? mine + kBatch * shelf.bytes : mine;
    for (size_t first = 0; first < moves.size(); first += kBatch) {
      MovePagesParams batch = BatchOf(shelf, moves.subspan(first));
      for (int i = 0; i < batch.count; ++i) {
        backend_->Copy(mine + i * shelf.bytes, Stored(shelf, moves[first + i]),
                       shelf.bytes);
      }
      if (shelf.parts > 1) {
        backend_->AllGather(mine, all, batch.count * shelf.bytes);
      }
      batch.parts = shelf.parts;
      batch.packed = reinterpret_cast<Real*>(all);
      batch.to_pool = true;
      backend_->MovePages(batch);
    }
  }
}

std::vector<HostTier::Shelf> HostTier::Shelves(const Backend& backend,
                                               const RequestState& state,
                                               Shard shard) {
  CHECK(kPageTokens % shard.ranks == 0);
  const KvPool& latent = state.target_kv;
  std::vector<Shelf> shelves = {
      latent.share.is_dealt()
          ? Shelf{.pool = latent}
          : Shelf{.pool = latent, .parts = shard.ranks, .part = shard.rank}};
  if (state.draft_kv.layers > 0) shelves.push_back({.pool = state.draft_kv});
  size_t offset = 0;
  for (Shelf& shelf : shelves) {
    shelf.offset = offset;
    shelf.bytes = backend.real_size() * shelf.pool.layers * shelf.pool.width *
                  shelf.pool.share.page_cells() / shelf.parts;
    offset += shelf.bytes;
  }
  return shelves;
}

// Of as many of the first `moves` as one op takes.
MovePagesParams HostTier::BatchOf(const Shelf& shelf,
                                  std::span<const PageMove> moves) {
  MovePagesParams batch = {
      .pool = shelf.pool,
      .count = static_cast<int>(std::min(moves.size(), kBatch)),
      .part_cells = shelf.pool.share.page_cells() / shelf.parts};
  for (int i = 0; i < batch.count; ++i) batch.pages[i] = moves[i].page;
  return batch;
}

}  // namespace kdtree
