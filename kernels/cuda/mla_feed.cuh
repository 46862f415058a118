// Brings the tiles of a block's items into shared memory, one after another.
//
// All that is to be known of a tile is worked out well ahead, 32 tiles at once,
// so that the loop over tiles looks nothing up in global memory.
//
// The tree mask is a gather: a row's ancestors are loaded to the very places
// where plain decoding would find them, which gives the same bits.
#pragma once

#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_cells.cuh"

namespace kdtree::cuda {

// For code that a loop over tiles seldom runs. What depends on it is not worked
// out before the loop, where it would hold registers.
__device__ __forceinline__ unsigned LaneHere() {
  return Pinned(static_cast<int>(threadIdx.x)) & (kWarpSize - 1);
}

// One tile of an item. Tokens count from the tile's first.
struct alignas(8) Turn {
  uint8_t path[kBlockSize];  // The row's, if the tile reaches it.
  int32_t scratch_cell;      // What the path's indices count from.
  int32_t cell;              // Of the tile's page; see PagedCell.
  int32_t row;
  int32_t partial;
  int32_t item;  // In the block's list.
  int16_t partial_stride;
  int8_t rows;      // 0 after the last tile.
  int8_t tokens;    // That exist.
  int8_t paged;     // That lie in the page. Negative if the path began earlier.
  int8_t adjacent;  // That follow `cell`: the paged, unless they are dealt out.
  int8_t visible;   // To the first row. Each later row sees one more.
  bool settled;     // Whether earlier steps wrote all of its cells.
  bool ends_span;
  bool ends_item;
};

template <typename Cell, int kStages>
struct FeedShared {
  Tile<Cell> tiles[kStages];
  Turn turns[2 * kWarpSize];
  Barrier landed[kStages];
};

// Turn i uses stage i % kStages. REQUIRES: a warp for each four tokens of a
// tile.
template <typename Cell, int kStages, bool kPlain>
class Feed {
 public:
  __device__ __forceinline__ Feed(const Batch& batch, const KvShare& share,
                                  const void* cells, const AttentionItem* list,
                                  FeedShared<Cell, kStages>& shared)
      : batch_(batch),
        share_(share),
        cells_(static_cast<const Cell*>(cells)),
        list_(list),
        shared_(shared) {}

  // All threads call this. It fills the stages with what may be read before
  // AwaitPreviousKernel.
  __device__ __forceinline__ void Start() const {
    if (threadIdx.x < kTurns) Describe(threadIdx.x, /*from_item=*/0);
    if (const unsigned stage = threadIdx.x - kTurns; stage < kStages)
      shared_.landed[stage].Init(kFours);
    __syncthreads();
    if (warp_ < kFours) FillStages(/*settled=*/true);
    // L2 is asked for the next, up to about the same bytes in either format.
    // More would delay the previous kernel's loads.
    constexpr int kEarlyTiles = sizeof(Cell) == sizeof(Fp8Cell) ? 8 : 4;
    if (warp_ < kStages || warp_ >= kEarlyTiles) return;
    if (turn(warp_).adjacent == kTileTokens && ElectLane())
      PrefetchToL2(cells_ + turn(warp_).cell, kTileTokens * sizeof(Cell));
  }

  // The first eight warps call this, which fills the other stages.
  __device__ __forceinline__ void AwaitInputs() const {
    AwaitPreviousKernel();
    FillStages(/*settled=*/false);
  }

  __device__ const Turn& turn(unsigned index) const {
    return shared_.turns[index % kTurns];
  }

  __device__ const Tile<Cell>& tile(unsigned index) const {
    return shared_.tiles[index % kStages];
  }

  __device__ __forceinline__ const Tile<Cell>& AwaitTile(unsigned index) const {
    shared_.landed[index % kStages].Await(index / kStages & 1);
    return tile(index);
  }

  // One warp calls this in each turn, once all are done with the turn before.
  // What it writes is not needed for many turns.
  __device__ __forceinline__ void LookAhead(unsigned index) const {
    if (index % kWarpSize > 0 || index == 0) return;
    const unsigned first = index + kWarpSize;
    Describe(first + LaneHere(), turn(first - 1).item);
  }

  // kWarps adjacent warps share a tile. Where this one's cells start, or null
  // if they must be gathered.
  template <int kWarps>
  __device__ __forceinline__ const Cell* Locate(unsigned index) const {
    const int first = 4 * FirstFour<kWarps>();
    const Cell* from = cells_ + (turn(index).cell + first);
    return turn(index).adjacent < first + kTileTokens / kWarps ? nullptr : from;
  }

  // `from` is what Locate gave. REQUIRES: all are done with the stage.
  template <int kWarps>
  __device__ __forceinline__ void Refill(unsigned index,
                                         const Cell* from) const {
    FenceBeforeBulkCopy();
    Fetch<kWarps>(index, from);
  }

 private:
  static constexpr int kTurns = 2 * kWarpSize;
  static constexpr int kFours = Tile<Cell>::kFours;

  template <int kWarps>
  __device__ int FirstFour() const {
    return (warp_ & (kWarps - 1)) * (kFours / kWarps);
  }

  __device__ __forceinline__ void Describe(unsigned index,
                                           int from_item) const {
    Turn& turn = shared_.turns[index % kTurns];
    while (index >= list_[from_item].tiles_after) ++from_item;
    const AttentionItem item = list_[from_item];
    turn.item = from_item;
    turn.rows = item.rows;
    turn.adjacent = 0;
    if (item.rows == 0) return;

    const int position = item.begin + (index - item.tiles_before) * kTileTokens;
    const auto before = [&](int end) {
      return max(min(end - position, kTileTokens), -kTileTokens);
    };
    const int end = min(position + kTileTokens, item.end);
    turn.cell = is_dealt() ? item.slot * batch_.page_table.pages_per_slot +
                                 position / kTileTokens * share_.ranks
                           : batch_.page_table.Cell(
                                 item.slot, min(position, item.paged_end - 1));
    if (end > item.paged_end) {
      const Row& row = batch_.rows[item.row];
      Store(turn.path,
            uint2{Load<uint32_t>(row.path), Load<uint32_t>(row.path + 4)});
      turn.scratch_cell = row.cell - row.index;
    }
    turn.row = item.row;
    turn.partial = item.partial;
    turn.partial_stride = item.partial_stride;
    turn.tokens = before(end);
    turn.paged = before(min(end, item.paged_end));
    turn.adjacent = is_dealt() ? 0 : turn.paged;
    turn.visible = before(item.first_row_end);
    turn.settled = only_trees() && end < item.paged_end;
    turn.ends_item = end == item.end;
    turn.ends_span =
        turn.ends_item || ((end - item.begin) & (item.span_tokens - 1)) == 0;
  }

  __device__ __forceinline__ void FillStages(bool settled) const {
#pragma unroll 1
    for (int index = 0; index < kStages && turn(index).rows > 0; ++index) {
      if (turn(index).settled == settled)
        Fetch<kFours>(index, Locate<kFours>(index));
    }
  }

  template <int kWarps>
  __device__ __forceinline__ void Fetch(unsigned index,
                                        const Cell* from) const {
    constexpr int kEach = kFours / kWarps;
    const int first = FirstFour<kWarps>();
    if (from == nullptr) {
#pragma unroll 1
      for (int i = 0; i < kEach; ++i) Gather(index, first + i);
    } else if (ElectLane()) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        shared_.landed[index % kStages].ArriveExpecting(4 * sizeof(Cell));
        Copy(index, first + i, 0, from + 4 * i, 4);
      }
    }
  }

  // Dealt out, a tile has this rank's share of as many pages as there are
  // ranks, and Turn::cell is where the table lists the first.
  __device__ __forceinline__ int PagedCell(const Turn& turn, int token) const {
    if (!is_dealt()) return turn.cell + token;
    const unsigned position = token * share_.ranks;
    const unsigned page =
        batch_.page_table.pages[turn.cell + position / kPageTokens];
    return (page * kPageTokens + position % kPageTokens) >>
           (__ffs(share_.ranks) - 1);
  }

  // Fetches a four token by token. Past the end the last token is repeated: its
  // weight will be zero.
  __device__ __forceinline__ void Gather(unsigned index, int four) const {
    const Turn& turn = this->turn(index);
    const int lane = LaneHere();
    if (turn.rows == 0 || lane >= 4) return;
    if (lane == 0)
      shared_.landed[index % kStages].ArriveExpecting(4 * sizeof(Cell));
    const int token = min(4 * four + lane, turn.tokens - 1);
    const int cell = token < turn.paged ? PagedCell(turn, token)
                                        : turn.scratch_cell +
                                              turn.path[token - turn.paged + 1];
    Copy(index, four, lane, cells_ + cell, 1);
  }

  __device__ __forceinline__ void Copy(unsigned index, int four, int nth,
                                       const Cell* from, int count) const {
    shared_.landed[index % kStages].Copy(
        &shared_.tiles[index % kStages].fours[four].cells[nth], from,
        count * sizeof(Cell), CachePolicy(/*read_once=*/only_trees()));
  }

  // A batch of local rows is never plain.
  __device__ bool is_dealt() const { return !kPlain && share_.is_dealt(); }
  __device__ bool only_trees() const { return batch_.size == batch_.tree_rows; }

  const int warp_ = WarpIndex();
  const Batch& batch_;
  const KvShare& share_;
  const Cell* const cells_;
  const AttentionItem* const list_;
  FeedShared<Cell, kStages>& shared_;
};

}  // namespace kdtree::cuda
