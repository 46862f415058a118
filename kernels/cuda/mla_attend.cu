// Attention over the items of a plan.
//
// The phases of a tile are a long chain of dependent instructions. With several
// rows, which share one pass over the tile, there is work enough in each phase
// for all warps to take it together. In plain decoding each phase has warps of
// its own, which pass the tiles on in a relay.

#include <type_traits>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_cells.cuh"
#include "kernels/cuda/mla_feed.cuh"
#include "kernels/cuda/mla_phases.cuh"

namespace kdtree::cuda {
namespace {

// Returns whether the turn's item has ended.
template <typename... Phases>
__device__ __forceinline__ bool EndTurn(const AttendJob& job, const Turn& turn,
                                        bool has_spans, Phases&... phases) {
  if (turn.ends_item) {
    (phases.End(job, turn), ...);
    return true;
  }
  if (has_spans && turn.ends_span) (phases.EndSpan(), ...);
  return false;
}

template <typename Cells>
class Together {
 public:
  static constexpr int kWarps = 8;
  // Eight rows need 200 for their queries and sums.
  static constexpr int kRegisters = 255;
  static constexpr int kStages = std::is_same_v<Cells, Fp8Cells> ? 3 : 2;

  struct Shared {
    FeedShared<typename Cells::Cell, kStages> feed;
    ScorePart scores[kItemRows * kQuarters / 2];
    RowWeights weights[kItemRows];
  };

  __device__ __forceinline__ Together(const AttendJob& job,
                                      const AttentionItem* list, Shared& shared)
      : job_(job),
        shared_(shared),
        feed_(job.p.batch, job.p.cache.share, job.cells, list, shared.feed) {}

  __device__ __forceinline__ void Run() {
    feed_.Start();
    do {
      TakeAnyItem<kItemRows>();
    } while (turn().rows > 0);
  }

 private:
  __device__ const Turn& turn() const { return feed_.turn(index_); }

  // Uses the least power of two that covers the item's rows.
  template <int kRows>
  __device__ __forceinline__ void TakeAnyItem() {
    if constexpr (kRows > 1) {
      if (turn().rows <= kRows / 2) return TakeAnyItem<kRows / 2>();
    }
    TakeItem<kRows>();
  }

  template <int kRows>
  __device__ __forceinline__ void TakeItem() {
    // The most rows leave no shared memory for four parts of the scores, and no
    // registers for all of a tile's values or for the sums of earlier spans.
    constexpr bool kCrowded = kRows == kItemRows;
    constexpr int kParts = kCrowded ? kQuarters / 2 : kQuarters;
    constexpr int kPasses = kCrowded ? 2 : 1;
    Scorer<Cells, kRows, kWarps, kParts> scorer(job_.p, turn());
    Weigher<Cells, kRows, kWarps, kParts> weigher;
    Mixer<Cells, kRows, kWarps, kPasses> mixer;
    if (index_ == 0) feed_.AwaitInputs();
    scorer.LoadQueries();
    for (bool ended = false; !ended; ++index_) {
      const auto& tile = feed_.AwaitTile(index_);
      scorer.Score(tile, shared_.scores);
      __syncthreads();
      const bool outgrown = weigher.Weigh(tile, turn(), job_.scale,
                                          shared_.scores, shared_.weights);
      mixer.LoadValues(tile, 0);
      if (threadIdx.x < kWarpSize) feed_.LookAhead(index_);
      if (__syncthreads_or(outgrown)) mixer.Rescale(shared_.weights);
      weigher.AddTile();
      if constexpr (kPasses > 1) {
        mixer.Mix(0, shared_.weights);
        mixer.LoadValues(tile, 1);
        __syncthreads();
      }
      mixer.Mix(kPasses - 1, shared_.weights);
      feed_.template Fetch<kWarps>(index_ + kStages);
      ended = EndTurn(job_, turn(), !kCrowded, mixer, weigher);
    }
  }

  const AttendJob& job_;
  Shared& shared_;
  const Feed<typename Cells::Cell, kStages, /*kPlain=*/false> feed_;
  unsigned index_ = 0;  // Of the turn.
};

template <typename Cells>
class Relay {
 public:
  // In this order.
  static constexpr int kMixWarps = 8;
  static constexpr int kScoreWarps = kQuarters;
  static constexpr int kWeighWarps = 2;
  static constexpr int kFetchWarps = 2;
  static constexpr int kWarps =
      kMixWarps + kScoreWarps + kWeighWarps + kFetchWarps;
  // Too many for a second block on a multiprocessor, which would leave another
  // idle, and few enough to start beside the previous kernel.
  static constexpr int kRegisters = 88;

  // So many turns may be under way. If fewer tiles fit, a tile is given up as
  // soon as it is in registers, and a later one's arrival shows that the turn
  // before it is over.
  static constexpr int kBatons = 4;
  static constexpr int kStages = std::is_same_v<Cells, Fp8Cells> ? kBatons : 2;

  struct Baton {
    ScorePart scores[kQuarters];
    RowWeights weights;
    Barrier scored;
    Barrier weighed;
  };

  struct Shared {
    FeedShared<typename Cells::Cell, kStages> feed;
    Baton batons[kBatons];
    Barrier freed[kStages];
  };

  __device__ __forceinline__ Relay(const AttendJob& job,
                                   const AttentionItem* list, Shared& shared)
      : job_(job),
        shared_(shared),
        feed_(job.p.batch, job.p.cache.share, job.cells, list, shared.feed) {}

  __device__ __forceinline__ void Run() {
    if (const int i = kWarps * kWarpSize - 1 - threadIdx.x; i < kBatons) {
      shared_.batons[i].scored.Init(kScoreWarps);
      shared_.batons[i].weighed.Init(kWeighWarps);
      if (i < kStages) shared_.freed[i].Init(kScoreWarps + kMixWarps);
    }
    feed_.Start();
    const int warp = WarpIndex();
    if (warp < kMixWarps) {
      feed_.AwaitInputs();
      while (turn().rows > 0) MixItem();
    } else if (warp < kMixWarps + kScoreWarps) {
      while (turn().rows > 0) ScoreItem();
    } else if (warp < kWarps - kFetchWarps) {
      AwaitPreviousKernel();
      while (turn().rows > 0) WeighItem();
    } else {
      AwaitPreviousKernel();
      FetchTiles(/*looks_ahead=*/warp == kWarps - 1);
    }
  }

 private:
  __device__ const Turn& turn() const { return feed_.turn(index_); }
  __device__ Baton& baton() const { return shared_.batons[index_ % kBatons]; }
  __device__ int baton_round() const { return index_ / kBatons & 1; }
  __device__ Barrier& freed() const { return shared_.freed[index_ % kStages]; }

  __device__ __forceinline__ static void ArriveAsWarp(Barrier& barrier) {
    __syncwarp();
    if (ElectLane()) barrier.Arrive(1);
  }

  __device__ __forceinline__ void ScoreItem() {
    Scorer<Cells, 1, kScoreWarps, kQuarters> scorer(job_.p, turn());
    if (index_ == 0) AwaitPreviousKernel();
    scorer.LoadQueries();
    for (bool ended = false; !ended; ++index_) {
      ended = turn().ends_item;
      scorer.Score(feed_.AwaitTile(index_), baton().scores);
      ArriveAsWarp(baton().scored);
      ArriveAsWarp(freed());
    }
  }

  __device__ __forceinline__ void WeighItem() {
    Weigher<Cells, 1, kWeighWarps, kQuarters> weigher;
    for (bool ended = false; !ended; ++index_) {
      baton().scored.Await(baton_round());
      weigher.Weigh(feed_.tile(index_), turn(), job_.scale, baton().scores,
                    &baton().weights);
      ArriveAsWarp(baton().weighed);
      weigher.AddTile();
      ended = EndTurn(job_, turn(), /*has_spans=*/true, weigher);
    }
  }

  __device__ __forceinline__ void MixItem() {
    Mixer<Cells, 1, kMixWarps, /*kPasses=*/1> mixer;
    for (bool ended = false; !ended; ++index_) {
      const RowWeights* weights = &baton().weights;
      mixer.LoadValues(feed_.AwaitTile(index_), 0);
      if (kStages < kBatons) ArriveAsWarp(freed());
      baton().weighed.Await(baton_round());
      if (mixer.IsOutgrown(weights)) mixer.Rescale(weights);
      mixer.Mix(0, weights);
      if (kStages == kBatons) ArriveAsWarp(freed());
      ended = EndTurn(job_, turn(), /*has_spans=*/true, mixer);
    }
  }

  __device__ __forceinline__ void FetchTiles(bool looks_ahead) {
    for (; feed_.turn(index_ + kStages).rows > 0; ++index_) {
      freed().Await(index_ / kStages & 1);
      feed_.template Fetch<kFetchWarps>(index_ + kStages);
      if (looks_ahead && index_ > kBatons) feed_.LookAhead(index_ - kBatons);
      __syncwarp();
    }
  }

  const AttendJob& job_;
  Shared& shared_;
  const Feed<typename Cells::Cell, kStages, /*kPlain=*/true> feed_;
  unsigned index_ = 0;  // Of the turn.
};

template <typename Block>
__global__ void __maxnreg__(Block::kRegisters)
    AttendKernel(const __grid_constant__ AttendJob job) {
  auto& shared = *PinnedSharedMemory<typename Block::Shared>();
  StartNextKernel();
  const AttentionItem* list = job.lists + blockIdx.x * job.list_size;
  if (list->rows > 0) return Block(job, list, shared).Run();
  if (blockIdx.x == 0) AwaitPreviousKernel();
}

template <typename Block>
void Launch(Queue& queue, const AttendJob& job) {
  constexpr size_t kSharedBytes = sizeof(typename Block::Shared);
  static_assert(kSharedBytes <= kMaxSharedBytes);
  queue.Launch(
      AttendKernel<Block>,
      {.blocks = dim3(AttendBlocks(queue.gpu()), CeilDiv(job.p.heads, kHeads)),
       .threads = Block::kWarps * kWarpSize,
       .shared_bytes = kSharedBytes},
      job);
}

template <typename Cells>
void LaunchFor(Queue& queue, const AttendJob& job) {
  job.p.batch.plain ? Launch<Relay<Cells>>(queue, job)
                    : Launch<Together<Cells>>(queue, job);
}

}  // namespace

void AttendSpans(Queue& queue, const MlaAttendParams& params,
                 const AttentionPlan& plan, const Partials& partials) {
  const AttendJob job = {
      .p = params,
      .lists = plan.lists,
      .list_size = plan.list_room() / AttendBlocks(queue.gpu()),
      .scale = params.scale * kLog2E,
      .cells = AsBf16(params.cache.data) + params.cache.Offset(params.layer, 0),
      .partials = partials};
  params.cache.format == KvFormat::kFp8 ? LaunchFor<Fp8Cells>(queue, job)
                                        : LaunchFor<Bf16Cells>(queue, job);
}

}  // namespace kdtree::cuda
