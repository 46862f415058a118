// Divides a batch's attention into items and deals them to the blocks, once for
// all layers.
//
// Small items fill the GPU, and large ones leave less to merge and read the
// cache for more rows at once. The bits are the same (see mla.h), so every way
// of cutting is priced and the cheapest taken.

#include <algorithm>
#include <climits>
#include <cmath>
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/settle.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = AttentionPlan::kMostBlocks;
constexpr int kLeastPartials = 512;
constexpr int kMostPartials = 16384;

// Pieces of a context. The first ones are short, which gives a short context
// some parallelism. Then they are four times as long, and double each time the
// position quadruples, so that a long one does not drown in partial results.
struct Pieces {
  int first_bits;  // The logarithm of the first length.
  int first_count;

  struct Level {
    int position;
    int piece;
    int bits;
    int end;
  };

  template <typename Reached>
  __host__ __device__ Level Find(Reached reached) const {
    Level level = {0, 0, first_bits, first_count << first_bits};
    while (true) {
      const int next =
          level.piece + ((level.end - level.position) >> level.bits);
      if (!reached(level.end, next)) return level;
      level = {level.end, next, level.bits + (level.piece == 0 ? 2 : 1),
               4 * level.end};
    }
  }

  __host__ __device__ int Containing(int position) const {
    const Level level = Find([=](int start, int) { return position >= start; });
    return level.piece + ((position - level.position) >> level.bits);
  }

  __host__ __device__ int Start(int piece) const {
    const Level level = Find([=](int, int first) { return piece >= first; });
    return level.position + ((piece - level.piece) << level.bits);
  }
};

// Each level has a multiple of kFanIn spans.
constexpr int kSpanBits = 6;
constexpr int kFirstSpans = 32;
constexpr int kFanInBits = 2;
static_assert(1 << kFanInBits == kFanIn);

struct PlanJob {
  Batch batch;
  AttentionPlan plan;
  int blocks;
};

struct Way {
  bool several_spans;
  int item_rows;
  int coarseness;  // Doublings of every span, which do change the bits.
};

constexpr int kWays = 7;

// Single spans with 1, 2, 4 or 8 rows, then several spans with 1, 2 or 4. Eight
// rows leave no registers for several spans.
__device__ Way NthWay(int n, int coarseness) {
  return {n >= 4, 1 << n % 4, coarseness};
}

// Rough times, in which merging one partial result takes kMergeCost.
constexpr int kMergeCost = 6;

__device__ int Cost(int rows, int tiles, int items = 1) {
  const int padded = rows > 4 ? 8 : rows > 2 ? 4 : 2;
  return tiles * (10 + padded) + items * (12 + 4 * padded);
}

// The items that one row lists. If it is the first of a group of rows, the
// pieces that the group shares. In a tree, also those that reach its own path.
class RowWork {
 public:
  __device__ RowWork(const PlanJob& job, int r, Way way)
      : row_(job.batch.rows[r]), r_(r) {
    if (row_.is_padding()) return;
    const int first = row_.position - (in_tree() ? row_.depth : row_.index);
    // The local rows of mla_dealt.h can lie deeper than they are many.
    const int last = max(
        row_.position,
        first + min(row_.segment_rows, in_tree() ? kBlockSize : INT_MAX) - 1);
    Cut(job, way, last);
    stride_ = pieces_.Containing(last) + 1;
    partials_ = pieces_.Containing(row_.position) + 1;
    first_own_ = in_tree() ? pieces_.Containing(first + 1) : partials_;
    if ((row_.index & (way.item_rows - 1)) > 0) return;
    group_rows_ = min(way.item_rows, row_.segment_rows - row_.index);
    shared_ = in_tree()
                  ? first_own_
                  : pieces_.Containing(row_.position + group_rows_ - 1) + 1;
  }

  __device__ int partials() const { return partials_; }
  // The room for them, which is the same for all rows of a segment.
  __device__ int stride() const { return stride_; }
  __device__ bool single_spans() const { return span_shift_ == 0; }
  __device__ int items() const { return shared_ + partials_ - first_own_; }

  __device__ AttentionItem Item(int nth, int first_partial) const {
    const bool is_shared = nth < shared_;
    const int piece = is_shared ? nth : first_own_ + nth - shared_;
    const int begin = pieces_.Start(piece);
    const int next = pieces_.Start(piece + 1);
    const int rows = is_shared ? group_rows_ : 1;
    // A chunk's rows that end before the piece are left out.
    const int left_out = max(begin - row_.position, 0);
    const int end = min(next, row_.position + rows);
    return {.row = r_ + left_out,
            .rows = rows - left_out,
            .partial = first_partial + left_out * stride_ + piece,
            .partial_stride = stride_,
            .slot = row_.slot,
            .begin = begin,
            .end = end,
            .span_tokens = (next - begin) >> span_shift_,
            .paged_end = in_tree() ? row_.position - row_.depth + 1 : end,
            .first_row_end = row_.position + left_out + 1,
            .tiles_after =
                static_cast<uint32_t>(CeilDiv(end - begin, kTileTokens))};
  }

  // Of all its items, and of about the dearest.
  __device__ int2 Costs() const {
    const auto costs = [&](int rows, int first, int last, int end) -> int2 {
      if (last < first) return {};
      const int start = pieces_.Start(last);
      end = min(end, pieces_.Start(last + 1));
      const int longest =
          max(end - start, start - pieces_.Start(max(last - 1, first)));
      return {Cost(rows, CeilDiv(end - pieces_.Start(first), kTileTokens),
                   last - first + 1),
              Cost(rows, CeilDiv(longest, kTileTokens))};
    };
    const int2 shared =
        costs(group_rows_, 0, shared_ - 1, row_.position + group_rows_);
    const int2 own = costs(1, first_own_, partials_ - 1, row_.position + 1);
    return {shared.x + own.x, max(shared.y, own.y)};
  }

 private:
  __device__ bool in_tree() const { return row_.stream >= 0; }

  __device__ void Cut(const PlanJob& job, Way way, int last) {
    pieces_ = {kSpanBits + way.coarseness, kFirstSpans};
    if (!in_tree() && job.batch.size > kSameBitsRows) {
      // These rows are promised nothing, and nearly fill the GPU uncut.
      const int count = CeilDiv(2 * job.blocks * kItemRows, job.batch.size);
      const int bits = 32 - __clz(max(last / count, 1023));
      pieces_ = {min(bits + way.coarseness, 24), min(count + 1, 64)};
    } else if (way.several_spans) {
      pieces_ = {pieces_.first_bits + kFanInBits, kFirstSpans / kFanIn};
      span_shift_ = kFanInBits;
    }
  }

  const Row row_;
  const int r_;
  Pieces pieces_ = {};
  int span_shift_ = 0;
  int stride_ = 0;
  int partials_ = 0;
  int first_own_ = 0;
  int group_rows_ = 0;
  int shared_ = 0;
};

struct Counts {
  int partials = 0;
  int items = 0;
};

using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct PlanShared {
  Scan::TempStorage scan;
  float prices[kWays];
  int starts[kThreads];
  int least_load;
};

// The sum of the earlier threads' values.
__device__ int SumBefore(int value, int& total, PlanShared& shared) {
  int before;
  __syncthreads();
  Scan(shared.scan).ExclusiveSum(value, before, total);
  return before;
}

// A warp calls this. Infinite if the partial results do not fit.
__device__ float Price(const PlanJob& job, Way way) {
  float total = 0;
  float dearest = 0;
  float partials = 0;
  for (int r = Lane(); r < job.batch.size; r += kWarpSize) {
    const RowWork work(job, r, way);
    const int2 costs = work.Costs();
    total += static_cast<float>(costs.x);
    dearest = fmaxf(dearest, static_cast<float>(costs.y));
    partials += work.stride() > kMostRowPartials
                    ? INFINITY
                    : static_cast<float>(work.stride());
  }
  const auto blocks = static_cast<float>(job.blocks);
  total = WarpSum(total) / blocks;
  dearest = WarpMax(dearest);
  partials = WarpSum(partials);
  if (partials > static_cast<float>(job.plan.capacity)) return INFINITY;
  return fmaxf(dearest, total + dearest / 4) + partials * kMergeCost / blocks;
}

__device__ Way CheapestWay(const PlanJob& job, PlanShared& shared) {
  const int warp = threadIdx.x / kWarpSize;
  for (int coarseness = 0;; ++coarseness) {
    if (warp < kWays)
      shared.prices[warp] = Price(job, NthWay(warp, coarseness));
    __syncthreads();
    int best = 0;
    for (int n = 1; n < kWays; ++n) {
      if (shared.prices[n] < shared.prices[best]) best = n;
    }
    if (shared.prices[best] < INFINITY) return NthWay(best, coarseness);
    __syncthreads();
  }
}

// Fills plan.ranges and plan.items, and returns the number of items.
__device__ int ListItems(const PlanJob& job, Way way, PlanShared& shared) {
  Counts done;
  for (int first = 0; first < job.batch.size; first += kThreads) {
    const int r = first + threadIdx.x;
    const bool exists = r < job.batch.size;
    const RowWork work(job, exists ? r : first, way);
    Counts total;
    const int partials_before =
        SumBefore(exists ? work.stride() : 0, total.partials, shared);
    shared.starts[threadIdx.x] =
        SumBefore(exists ? work.items() : 0, total.items, shared);
    if (exists)
      job.plan.ranges[r] = {
          work.stride() > 0 ? done.partials + partials_before : 0,
          work.partials(), work.single_spans()};
    __syncthreads();
    for (int i = threadIdx.x; i < total.items; i += kThreads) {
      int owner = 0;
      for (int step = kThreads / 2; step > 0; step /= 2) {
        if (shared.starts[owner + step] <= i) owner += step;
      }
      job.plan.items[done.items + i] =
          RowWork(job, first + owner, way)
              .Item(i - shared.starts[owner],
                    job.plan.ranges[first + owner].first);
    }
    done = {done.partials + total.partials, done.items + total.items};
  }
  __syncthreads();
  return done.items;
}

__device__ int Cost(const AttentionItem& item) {
  return Cost(item.rows, item.tiles());
}

// Fills plan.order by falling cost, to within an eighth.
__device__ void SortItems(const AttentionPlan& plan, int count,
                          PlanShared& shared) {
  const auto bucket = [&](int i) {
    const auto cost = static_cast<float>(Cost(plan.items[i]));
    return &shared
                .starts[(__float_as_int(0x1p32F) - __float_as_int(cost)) >> 20];
  };
  shared.starts[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) atomicAdd(bucket(i), 1);
  __syncthreads();
  int total;
  shared.starts[threadIdx.x] =
      SumBefore(shared.starts[threadIdx.x], total, shared);
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads)
    plan.order[atomicAdd(bucket(i), 1)] = i;
}

// A thread fills a block's list. In each round, the blocks with about the least
// to do take the dearest items that are left.
__device__ void DealItems(const PlanJob& job, int count, PlanShared& shared) {
  const AttentionPlan& plan = job.plan;
  const int block = threadIdx.x;
  const int list_size = plan.list_room() / job.blocks;
  AttentionItem* list = plan.lists + block * list_size;
  if (count <= job.blocks) {
    if (block >= job.blocks) return;
    list[0] = block < count ? plan.items[block] : AttentionItem{};
    list[1] = {};
    return;
  }
  SortItems(plan, count, shared);
  int taken = 0;
  int tiles = 0;
  int load = 0;
  for (int dealt = 0, takers = 0; dealt < count; dealt += takers) {
    if (block == 0) shared.least_load = INT_MAX;
    __syncthreads();
    const int slack = Cost(plan.items[plan.order[dealt]]) / 8;
    const bool has_room = block < job.blocks && taken + 1 < list_size;
    if (has_room) atomicMin(&shared.least_load, load);
    __syncthreads();
    const bool takes = has_room && load <= shared.least_load + slack;
    const int nth = dealt + SumBefore(takes, takers, shared);
    if (!takes || nth >= count) continue;
    AttentionItem item = plan.items[plan.order[nth]];
    item.tiles_before = tiles;
    item.tiles_after = tiles += item.tiles();
    list[taken++] = item;
    load += Cost(item);
  }
  if (block < job.blocks) list[taken] = {};
}

__global__ void __launch_bounds__(kThreads)
    PlanAttentionKernel(const __grid_constant__ PlanJob job) {
  PlanShared& shared = *SharedMemory<PlanShared>();
  AwaitPreviousKernel();
  DealItems(job, ListItems(job, CheapestWay(job, shared), shared), shared);
}

}  // namespace

int PartialCapacity(int rows, int tree_rows, int context) {
  const int cut_rows = std::max(tree_rows, std::min(rows, kSameBitsRows));
  const int spans = Pieces{kSpanBits, kFirstSpans}.Containing(context);
  return rows + std::clamp(cut_rows * spans, kLeastPartials, kMostPartials);
}

void PlanAttention(Queue& queue, const Batch& batch,
                   const AttentionPlan& plan) {
  queue.Launch(PlanAttentionKernel,
               {.blocks = dim3(1),
                .threads = kThreads,
                .shared_bytes = sizeof(PlanShared)},
               PlanJob{batch, plan, AttendBlocks(queue.gpu())});
  Settle(queue);
}

}  // namespace kdtree::cuda
