// Attention over the items of a plan.
//
// The phases of a tile are a long chain of dependent instructions, so warps in
// different phases work side by side. With several rows, two teams of warps
// have half of the rows each, and one runs ahead of the other. In plain
// decoding each phase has warps of its own, which pass the tiles on in a relay.

#include <type_traits>

#include "kernels/cuda/math.cuh"
#include "kernels/cuda/mla.h"
#include "kernels/cuda/mla_cells.cuh"
#include "kernels/cuda/mla_feed.cuh"
#include "kernels/cuda/mla_phases.cuh"

namespace kdtree::cuda {
namespace {

// Some warps pass it, and others wait until all of those have. One of kCount
// serves each turn.
template <int kCount>
class Gates {
 public:
  // All threads call this, and then __syncthreads.
  __device__ __forceinline__ void Init(int warps) {
    if (const unsigned i = blockDim.x - 1 - threadIdx.x; i < kCount)
      barriers_[i].Init(warps * kWarpSize);
  }
  __device__ __forceinline__ void Pass(unsigned turn) {
    barriers_[turn % kCount].Arrive(1);
  }
  __device__ __forceinline__ void Await(unsigned turn) {
    barriers_[turn % kCount].Await(turn / kCount & 1);
  }

 private:
  Barrier barriers_[kCount];
};

// Returns whether the turn's item has ended too.
template <bool kSeveralSpans, typename... Phases>
__device__ __forceinline__ bool EndSpan(const AttendJob& job, const Turn& turn,
                                        Phases&... phases) {
  (phases.EndSpan(), ...);
  if (kSeveralSpans && !turn.ends_item) return false;
  (phases.End(job, turn), ...);
  return true;
}

template <typename Cells>
class Teams {
 public:
  static constexpr int kTeamWarps = kQuarters;
  static constexpr int kWarps = 2 * kTeamWarps;
  // Four rows need 200 for their queries and sums. Near this limit, a little
  // more makes the compiler load each operand just before its use.
  static constexpr int kRegisters = 255;
  static constexpr int kStages = std::is_same_v<Cells, Fp8Cells> ? 3 : 2;

  struct Shared {
    FeedShared<typename Cells::Cell, kStages> feed;
    // There is no room for the part of its scores that a warp has made itself.
    RowShared<kQuarters - 1> rows[2][kTeamWarps];
    Gates<kStages> freed;  // By the first team.
  };

  __device__ __forceinline__ Teams(const AttendJob& job,
                                   const AttentionItem* list, Shared& shared)
      : job_(job),
        shared_(shared),
        rows_(shared.rows[team_]),
        feed_(job.p.batch, job.p.cache.share, job.cells, list, shared.feed) {}

  __device__ __forceinline__ void Run() {
    shared_.freed.Init(kTeamWarps);
    feed_.Start();
    do {
      if (turn().rows > kItemRows / 2) {
        TakeItem<kItemRows / 2>();
      } else if (turn().rows > team_ * kItemRows / 4) {
        TakeItem<kItemRows / 4>();
      } else {
        OnlyFetch();
      }
    } while (turn().rows > 0);
  }

 private:
  __device__ const Turn& turn() const { return feed_.turn(index_); }
  __device__ TeamBarrier team() const { return {1 + team_, kTeamWarps}; }

  // A team has kRows rows, of which a warp weighs the one `member_ % kRows`.
  template <int kRows>
  __device__ __forceinline__ void TakeItem() {
    // The most rows leave no registers for the sums of earlier spans.
    constexpr bool kSeveralSpans = 2 * kRows < kItemRows;
    Scorer<Cells, kRows> scorer(job_.p, turn(), team_ * kRows, member_ % kRows);
    if (index_ == 0) feed_.AwaitInputs();
    scorer.LoadQueries();
    Weigher<Cells, kSeveralSpans> weigher(team_ * kRows + member_ % kRows);
    Mixer<Cells, kRows, kTeamWarps, kSeveralSpans> mixer(team_ * kRows);
    for (bool ended = false; !ended; ++index_) {
      const auto& tile = feed_.AwaitTile(index_);
      const Places own = ShareScores(scorer, tile);
      weigher.LoadScales(tile);
      const int visible = turn().visible;
      team().Join();
      const bool rescales =
          weigher.Weigh(visible, job_.scale, &own, rows_[member_]);
      const auto first_values = mixer.LoadValues(tile, 0);
      if (team().JoinAndAskAny(rescales)) [[unlikely]]
        mixer.Rescale(rows_);
      const auto* next = LocateNext();
      const bool ends_span = turn().ends_span;
      mixer.Mix(rows_, [&](int step) {
        return step == 0 ? first_values : mixer.LoadValues(tile, step);
      });
      FreeTile(next);
      ended = ends_span && EndSpan<kSeveralSpans>(job_, turn(), mixer, weigher);
    }
  }

  // Hands this warp's quarter of the scores to those that weigh them, and
  // returns its own row's. The parts are placed so that quarters 0 and 1 are
  // always added first, and so are 2 and 3.
  template <int kRows>
  __device__ __forceinline__ Places
  ShareScores(const Scorer<Cells, kRows>& scorer,
              const Tile<typename Cells::Cell>& tile) const {
    Places own;
    scorer.Score(tile, [&](int nth, int eight, float2 scores) {
      if (nth == 0) own.eights[eight] = scores;
      for (int apart = nth; apart < kTeamWarps; apart += kRows) {
        if (apart == 0) continue;
        auto& part = rows_[member_ ^ apart].scores[kQuarters - 1 - apart];
        part[eight][Lane()] = scores;
      }
    });
    return own;
  }

  __device__ __forceinline__ void OnlyFetch() {
    if (index_ == 0) feed_.AwaitInputs();
    FreeTile(LocateNext());
    ++index_;
  }

  __device__ __forceinline__ const Cells::Cell* LocateNext() const {
    return feed_.template Locate<kTeamWarps>(index_ + kStages);
  }

  // The second team refills the stage, and so falls behind the first.
  __device__ __forceinline__ void FreeTile(const Cells::Cell* next) {
    team().Join();
    if (team_ == 0) return shared_.freed.Pass(index_);
    shared_.freed.Await(index_);
    feed_.template Refill<kTeamWarps>(index_ + kStages, next);
    if (member_ == 0) feed_.LookAhead(index_);
    __syncwarp();
  }

  const int team_ = WarpIndex() / kTeamWarps;
  const int member_ = WarpIndex() & (kTeamWarps - 1);
  const AttendJob& job_;
  Shared& shared_;
  RowShared<kQuarters - 1>* const rows_;
  const Feed<typename Cells::Cell, kStages, /*kPlain=*/false> feed_;
  unsigned index_ = 0;  // Of the turn.
};

template <typename Cells>
class Relay {
 public:
  // In this order, with the warp that weighs between the last two.
  static constexpr int kMixWarps = 8;
  static constexpr int kScoreWarps = kQuarters;
  static constexpr int kFetchWarps = 2;
  static constexpr int kWarps = kMixWarps + kScoreWarps + 1 + kFetchWarps;
  // Too many for a second block on a multiprocessor, which would leave another
  // idle, and few enough to run beside the previous kernel or the next.
  static constexpr int kRegisters = 88;

  // A tile is given up as soon as it is in registers. So the arrival of the
  // next in its stage shows only that the turn before it is over.
  static constexpr int kStages = std::is_same_v<Cells, Fp8Cells> ? 4 : 2;
  static constexpr int kBatons = kStages + 1;

  struct Shared {
    FeedShared<typename Cells::Cell, kStages> feed;
    RowShared<kQuarters> batons[kBatons];
    Gates<kBatons> scored;
    Gates<kBatons> weighed;
    Gates<kStages> freed;
  };

  __device__ __forceinline__ Relay(const AttendJob& job,
                                   const AttentionItem* list, Shared& shared)
      : job_(job),
        shared_(shared),
        feed_(job.p.batch, job.p.cache.share, job.cells, list, shared.feed) {}

  __device__ __forceinline__ void Run() {
    shared_.scored.Init(kScoreWarps);
    shared_.weighed.Init(1);
    shared_.freed.Init(kWarps - kFetchWarps);
    feed_.Start();
    const int warp = WarpIndex();
    if (warp < kMixWarps) {
      feed_.AwaitInputs();
      while (turn().rows > 0) MixItem();
    } else if (warp < kMixWarps + kScoreWarps) {
      while (turn().rows > 0) ScoreItem(/*quarter=*/warp - kMixWarps);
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
  __device__ RowShared<kQuarters>& baton() const {
    return shared_.batons[index_ % kBatons];
  }

  __device__ __forceinline__ void ScoreItem(int quarter) {
    Scorer<Cells, 1> scorer(job_.p, turn(), /*first_row=*/0, /*shuffle=*/0);
    if (index_ == 0) AwaitPreviousKernel();
    scorer.LoadQueries();
    for (bool ended = false; !ended; ++index_) {
      ended = turn().ends_item;
      auto& part = baton().scores[quarter];
      scorer.Score(feed_.AwaitTile(index_),
                   [&](int /*nth*/, int eight, float2 scores) {
                     part[eight][Lane()] = scores;
                   });
      shared_.scored.Pass(index_);
      shared_.freed.Pass(index_);
    }
  }

  __device__ __forceinline__ void WeighItem() {
    Weigher<Cells, /*kSeveralSpans=*/true> weigher(/*row=*/0);
    for (bool ended = false; !ended; ++index_) {
      weigher.LoadScales(feed_.AwaitTile(index_));
      const int visible = turn().visible;
      shared_.freed.Pass(index_);
      shared_.scored.Await(index_);
      weigher.Weigh(visible, job_.scale, /*own=*/nullptr, baton());
      shared_.weighed.Pass(index_);
      ended = turn().ends_span && EndSpan<true>(job_, turn(), weigher);
    }
  }

  __device__ __forceinline__ void MixItem() {
    using RowMixer = Mixer<Cells, 1, kMixWarps, /*kSeveralSpans=*/true>;
    RowMixer mixer(/*first_row=*/0);
    for (bool ended = false; !ended; ++index_) {
      const auto& tile = feed_.AwaitTile(index_);
      typename Cells::Values values[RowMixer::kSteps];
#pragma unroll
      for (int i = 0; i < RowMixer::kSteps; ++i)
        values[i] = mixer.LoadValues(tile, i);
      shared_.freed.Pass(index_);
      shared_.weighed.Await(index_);
      const float2 factors = mixer.Factors(baton());
      if (factors.x != 1 || factors.y != 1) mixer.Rescale(&baton());
      mixer.Mix(&baton(), [&](int step) { return values[step]; });
      ended = turn().ends_span && EndSpan<true>(job_, turn(), mixer);
    }
  }

  __device__ __forceinline__ void FetchTiles(bool looks_ahead) {
    for (; feed_.turn(index_ + kStages).rows > 0; ++index_) {
      const auto* next = feed_.template Locate<kFetchWarps>(index_ + kStages);
      shared_.freed.Await(index_);
      feed_.template Refill<kFetchWarps>(index_ + kStages, next);
      if (looks_ahead) feed_.LookAhead(index_);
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
                    : Launch<Teams<Cells>>(queue, job);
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
