#include "engine/step/host_tier.h"

#include <algorithm>

#include "base/check.h"
#include "base/status.h"

namespace kdtree {
namespace {

constexpr size_t kBatch = MovePagesParams::kMostPages;

// A page that is granted may be written.
bool GrantsSavedPage(const StepPlan& plan) {
  std::vector<int32_t> saved;
  saved.reserve(plan.saves.size());
  for (const PageMove& move : plan.saves) saved.push_back(move.page);
  std::ranges::sort(saved);
  return std::ranges::any_of(plan.grants, [&](const PageGrant& grant) {
    return std::ranges::binary_search(saved, grant.page);
  });
}

}  // namespace

size_t HostTier::PageBytes(const Backend& backend, const RequestState& state,
                           Shard shard) {
  size_t sum = 0;
  for (const Shelf& shelf : Shelves(backend, state, shard)) sum += shelf.bytes;
  return sum;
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
  ASSIGN_OR_RETURN(tier.pages_, backend.AllocatePinned(
                                    pages * PageBytes(backend, state, shard)));
  std::byte* next = tier.pages_.get();
  for (Shelf& shelf : tier.shelves_) {
    shelf.stored = next;
    next += pages * shelf.bytes;
  }
  ASSIGN_OR_RETURN(tier.staging_,
                   backend.Allocate(StagingBytes(backend, state, shard)));
  return tier;
}

void HostTier::Start(const StepPlan& plan) {
  queue_->Fork();
  Move(plan.saves, /*to_pool=*/false);
  if (GrantsSavedPage(plan)) queue_->Join();
  Move(plan.restores, /*to_pool=*/true);
}

void HostTier::Finish(const StepPlan& plan) {
  queue_->Join();
  for (const Shelf& shelf : shelves_) {
    if (shelf.parts > 1) Gather(shelf, plan.restores);
  }
}

// Of this rank's parts. The copy engines cross the link, so that a kernel holds
// its multiprocessors only for the microseconds that it takes to pack a batch.
void HostTier::Move(std::vector<PageMove> moves, bool to_pool) {
  std::ranges::stable_sort(moves, {}, &PageMove::host_page);
  for (const Shelf& shelf : shelves_) {
    for (size_t first = 0; first < moves.size(); first += kBatch) {
      const auto rest = std::span(moves).subspan(first);
      MovePagesParams batch = BatchOf(shelf, rest);
      batch.to_pool = to_pool;
      if (!to_pool) queue_->MovePages(batch);
      CopyStaged(shelf, rest.first(batch.count), to_pool);
      if (to_pool) queue_->MovePages(batch);
    }
  }
}

// Adjacent host pages share a copy.
void HostTier::CopyStaged(const Shelf& shelf, std::span<const PageMove> moves,
                          bool to_pool) {
  for (size_t first = 0, end = 0; first < moves.size(); first = end) {
    do {
      ++end;
    } while (end < moves.size() &&
             moves[end].host_page == moves[end - 1].host_page + 1);
    std::byte* staged = staging_.get() + first * shelf.bytes;
    std::byte* stored = shelf.stored + moves[first].host_page * shelf.bytes;
    queue_->Copy(to_pool ? staged : stored, to_pool ? stored : staged,
                 (end - first) * shelf.bytes);
  }
}

void HostTier::Gather(const Shelf& shelf, std::span<const PageMove> moves) {
  std::byte* all = staging_.get() + kBatch * shelf.bytes;
  for (size_t first = 0; first < moves.size(); first += kBatch) {
    MovePagesParams batch = BatchOf(shelf, moves.subspan(first));
    backend_->MovePages(batch);
    backend_->AllGather(batch.packed, all, batch.count * shelf.bytes);
    batch.first_part = 0;
    batch.parts = shelf.parts;
    batch.packed = reinterpret_cast<Real*>(all);
    batch.to_pool = true;
    backend_->MovePages(batch);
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
  for (Shelf& shelf : shelves) {
    shelf.bytes = backend.real_size() * shelf.pool.layers * shelf.pool.width *
                  shelf.pool.share.page_cells() / shelf.parts;
  }
  return shelves;
}

// Packs this rank's parts of as many of the first `moves` as one op takes.
MovePagesParams HostTier::BatchOf(const Shelf& shelf,
                                  std::span<const PageMove> moves) const {
  MovePagesParams batch = {
      .pool = shelf.pool,
      .count = static_cast<int>(std::min(moves.size(), kBatch)),
      .part_cells = shelf.pool.share.page_cells() / shelf.parts,
      .first_part = shelf.part,
      .packed = reinterpret_cast<Real*>(staging_.get())};
  for (int i = 0; i < batch.count; ++i) batch.pages[i] = moves[i].page;
  return batch;
}

}  // namespace kdtree
