#include "engine/schedule/tree_masks.h"

#include <algorithm>
#include <mutex>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "base/parallel.h"

namespace kdtree {
namespace {

// A mask takes tens of microseconds, and so does starting a thread.
constexpr int kRowsPerThread = 16;
constexpr int kMostThreads = 16;

// Adds each distinct mask to a StepMasks once. Thread-safe.
class MaskList {
 public:
  explicit MaskList(StepMasks& masks) : masks_(masks) {}

  void Set(int row, std::span<const uint32_t> mask) {
    const size_t hash = absl::Hash<std::string_view>()(
        {reinterpret_cast<const char*>(mask.data()), mask.size_bytes()});
    const std::lock_guard lock(mutex_);
    std::vector<uint32_t>& bits = masks_.bits;
    const auto next = static_cast<int32_t>(bits.size() / mask.size());
    int32_t& index = by_hash_.try_emplace(hash, next).first->second;
    if (index == next ||
        !std::equal(mask.begin(), mask.end(), &bits[index * mask.size()])) {
      index = next;
      bits.insert(bits.end(), mask.begin(), mask.end());
    }
    masks_.by_row[row] = index;
  }

 private:
  std::mutex mutex_;
  StepMasks& masks_;
  absl::flat_hash_map<size_t, int32_t> by_hash_;
};

}  // namespace

StepMasks MaskTrees(std::span<Guide* const> guides, std::span<const Tree> trees,
                    int vocab_size) {
  StepMasks masks = {.words = WordRange::Covering(0, vocab_size)};
  std::vector<int> first_rows;
  int rows = 0;
  int guided_rows = 0;
  for (size_t i = 0; i < guides.size(); ++i) {
    const int own = trees.empty() ? 1 : trees[i].actual;
    first_rows.push_back(rows);
    rows += own;
    if (guides[i] != nullptr) guided_rows += own;
  }
  masks.by_row.assign(rows, StepMasks::kFree);

  MaskList list(masks);
  const int threads = std::min(
      {CeilDiv(guided_rows, kRowsPerThread), CountCores(), kMostThreads});
  ParallelFor(guides.size(), threads, [&](size_t i) {
    if (guides[i] == nullptr) return;
    Guide::Draft draft;
    if (!trees.empty()) {
      draft = {.tokens = std::span(trees[i].token).first(trees[i].actual),
               .parents = std::span(trees[i].parent).first(trees[i].actual)};
    }
    guides[i]->ForEachMask(draft,
                           [&](int node, std::span<const uint32_t> mask) {
                             list.Set(first_rows[i] + node, mask);
                           });
  });
  return masks;
}

}  // namespace kdtree
