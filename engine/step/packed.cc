#include "engine/step/packed.h"

#include <algorithm>

#include "kernels/arena.h"

namespace kdtree {
namespace {

struct PlanSizes {
  size_t streams = 0;
  size_t grants = 0;
  size_t resets = 0;
  size_t chunks = 0;
  size_t chunk_tokens = 0;
};

PackedPlan LayOutPlan(std::byte* memory, const PlanSizes& sizes) {
  Arena arena(memory);
  return {.header = arena.Take<PlanHeader>(1),
          .streams = arena.Take<Stream>(sizes.streams),
          .grants = arena.Take<PageGrant>(sizes.grants),
          .resets = arena.Take<CursorReset>(sizes.resets),
          .chunks = arena.Take<Chunk>(sizes.chunks),
          .chunk_tokens = arena.Take<int32_t>(sizes.chunk_tokens),
          .bytes = arena.used()};
}

}  // namespace

size_t PackedPlan::MaxBytes(const StepLimits& limits) {
  const size_t slots = limits.slots;
  const PlanSizes most = {
      .streams = slots,
      .grants = slots * limits.pages_per_slot,
      .resets = slots,
      .chunks = slots + 1,  // See ArrangeChunks.
      .chunk_tokens = static_cast<size_t>(limits.chunk_tokens)};
  return LayOutPlan(nullptr, most).bytes;
}

PackedPlan PackedPlan::At(std::byte* memory, const StepPlan& plan) {
  return LayOutPlan(memory, {.streams = plan.streams.size(),
                             .grants = plan.grants.size(),
                             .resets = plan.resets.size(),
                             .chunks = plan.chunks.size(),
                             .chunk_tokens = plan.chunk_tokens.size()});
}

void PackedPlan::Write(const StepPlan& plan) const {
  *header = {.stream_count = static_cast<int32_t>(plan.streams.size()),
             .pruning = plan.pruning,
             .variant = plan.variant};
  std::ranges::copy(plan.streams, streams);
  std::ranges::copy(plan.grants, grants);
  std::ranges::copy(plan.resets, resets);
  std::ranges::copy(plan.chunks, chunks);
  std::ranges::copy(plan.chunk_tokens, chunk_tokens);
}

PackedResult PackedResult::At(std::byte* memory, int capacity) {
  Arena arena(memory);
  return {.acceptances = arena.Take<Acceptance>(capacity),
          .emitted = arena.Take<Choice>(size_t{kBlockSize} * capacity),
          .drafts = arena.Take<DraftRecord>(capacity),
          .bytes = arena.used()};
}

size_t PackedResult::UsedBytes(int streams, bool drafted) const {
  const void* end = emitted + ptrdiff_t{kBlockSize} * streams;
  if (drafted) end = drafts + streams;
  return static_cast<const std::byte*>(end) -
         reinterpret_cast<const std::byte*>(acceptances);
}

}  // namespace kdtree
