#include "engine/step/halves.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "kernels/ops.h"

namespace kdtree {
namespace {

struct Part {
  bool leads = false;
  Chunk chunk;
  const int32_t* tokens = nullptr;
};

int LeadingRows(const StepPlan& plan) {
  const int tokens = static_cast<int>(plan.chunk_tokens.size());
  const int rows = std::min(tokens, (plan.TreeRows() + tokens) / 2);
  return rows > kSameBitsRows ? rows : 0;
}

}  // namespace

int ArrangeChunks(StepPlan& plan, bool halve) {
  int unfilled = halve ? LeadingRows(plan) : 0;
  const std::vector<int32_t> tokens = std::exchange(plan.chunk_tokens, {});
  std::vector<Part> parts;
  const int32_t* next = tokens.data();
  for (const auto [slot, position, count] : std::exchange(plan.chunks, {})) {
    const int front = std::min(count, unfilled);
    if (front > 0) parts.push_back({true, {slot, position, front}, next});
    if (front < count) {
      parts.push_back(
          {false, {slot, position + front, count - front}, next + front});
    }
    unfilled -= front;
    next += count;
  }
  std::ranges::stable_sort(parts, {}, [](const Part& part) {
    return std::pair(part.leads, part.chunk.tokens);
  });
  for (const Part& part : parts) {
    plan.chunks.push_back(part.chunk);
    plan.chunk_tokens.insert(plan.chunk_tokens.end(), part.tokens,
                             part.tokens + part.chunk.tokens);
  }
  return static_cast<int>(std::ranges::count(parts, true, &Part::leads));
}

// A row has two sums in a layer, and a sum sends twice what a gather does.
int RowsLostToGather(const StepPlan& plan, const KvPool& cache, int hidden) {
  if (!cache.share.is_dealt()) return 0;
  int unfilled = LeadingRows(plan);
  for (const Chunk& chunk : plan.chunks) {
    if (unfilled > 0 && unfilled < chunk.tokens) {
      const int64_t context = chunk.position + unfilled;
      return static_cast<int>(context * cache.width / (int64_t{4} * hidden));
    }
    unfilled -= chunk.tokens;
  }
  return 0;
}

Halves Halve(const Batch& batch, int leading_chunks) {
  Batch follower = batch;
  follower.is_half = true;
  for (int i = 0; i < leading_chunks; ++i)
    follower.size -= batch.chunks[--follower.chunk_count].tokens;
  return {{.rows = batch.rows + follower.size,
           .size = batch.size - follower.size,
           .page_table = batch.page_table,
           .chunks = batch.chunks + follower.chunk_count,
           .chunk_count = leading_chunks,
           .is_half = true},
          follower};
}

}  // namespace kdtree
