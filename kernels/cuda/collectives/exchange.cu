// Each launch is a round, in which a block talks only to the same block of the
// other ranks: it writes into their memory, and polls its own.
//
// Rounds alternate between two payloads, so none needs a closing barrier. To
// finish round n + 1 a rank must have heard, directly or through an owner, from
// every other in that round. They have therefore all finished reading round n
// before it writes round n + 2 in the same place.

#include <algorithm>

#include "kernels/cuda/add_norm.cuh"
#include "kernels/cuda/collectives/exchange.h"

namespace kdtree::cuda {
namespace {

// The blocks of a round add exactly kRoundWorth to Post::progress, so each of
// them reads the same round from it, as long as it reads before it adds.
constexpr uint64_t kRoundWorth = Mailbox::kMaxBlocks;
constexpr uint64_t kGaveUp = uint64_t{1} << 63;

constexpr int kGatherThreads = 256;

struct Ranks {
  int first;  // Counts on from here, around the ring.
  int count;
};

// A block's part in a round. Every thread makes every call.
//
// A rank that has once given up neither waits nor sends again. Its queue then
// drains at once, and the others fail too rather than use what it computed.
class Round {
 public:
  // REQUIRES: the previous kernel has finished.
  __device__ explicit Round(const Post& post)
      : post_(post), block_(blockIdx.x) {
    const uint64_t progress = LoadRelaxed(post.progress);
    gave_up_ = progress >= kGaveUp;
    number_ = progress / kRoundWorth + 1;
  }

  // Each starts after itself, so that they do not all write to one at a time.
  __device__ Ranks Everyone() const { return {post_.rank + 1, post_.ranks}; }

  template <typename Write>
  __device__ void Send(Ranks to, Write write) const {
    if (gave_up_) return;
#pragma unroll 1
    for (int i = 0; i < to.count; ++i) {
      write(post_.outboxes[At(to, i)]->payloads[number_ % 2]);
    }
  }

  // Delivers all that the block has sent.
  __device__ void Signal(Ranks to) {
    gave_up_ = __syncthreads_or(gave_up_);
    if (threadIdx.x >= to.count || gave_up_) return;
    StoreRelease(&post_.outboxes[At(to, threadIdx.x)]->flags[block_], number_);
  }

  // Call it once, after a Signal.
  __device__ void Count() const {
    if (threadIdx.x != 0) return;
    const int others = gridDim.x - 1;
    atomicAdd(Progress(), block_ == 0 ? kRoundWorth - others : 1);
  }

  __device__ void AwaitEveryone() {
    Await(Everyone(), post_.patience_ns, &post_.silence->sender);
  }

  // Waits longer, so that a rank that holds up the owner is named first.
  __device__ void AwaitOwner(int owner) {
    Await({owner, 1}, post_.patience_ns * 3 / 2, &post_.silence->owner);
  }

  __device__ const Bf16* Received(int rank) const {
    return Inbox(rank).payloads[number_ % 2];
  }

 private:
  __device__ int At(Ranks ranks, int index) const {
    const int rank = ranks.first + index;
    return rank < post_.ranks ? rank : rank - post_.ranks;
  }

  __device__ const Mailbox& Inbox(int rank) const {
    return post_.inboxes[rank * post_.inbox_step];
  }

  __device__ unsigned long long* Progress() const {
    return reinterpret_cast<unsigned long long*>(post_.progress);
  }

  __device__ void Await(Ranks from, uint64_t patience_ns, int32_t* silent) {
    if (threadIdx.x < from.count && !gave_up_) {
      const int rank = At(from, threadIdx.x);
      if (!Arrives(&Inbox(rank).flags[block_], patience_ns)) {
        gave_up_ = true;
        *silent = rank;
        atomicOr(Progress(), kGaveUp);
      }
    }
    gave_up_ = __syncthreads_or(gave_up_);
  }

  __device__ bool Arrives(const uint64_t* flag, uint64_t patience_ns) const {
    const uint64_t deadline = Nanoseconds() + patience_ns;
    while (LoadAcquire(flag) < number_) {
      if (Nanoseconds() > deadline) return false;
    }
    return true;
  }

  const Post& post_;
  int block_;
  uint64_t number_;
  bool gave_up_;
};

__device__ __forceinline__ Octet SumRanks(const Bf16* first, int stride,
                                          int ranks) {
  if (ranks % 8 == 0) return SumTerms<8>(first, stride, ranks);
  if (ranks % 4 == 0) return SumTerms<4>(first, stride, ranks);
  return SumTerms<1>(first, stride, ranks);
}

template <int kAtOnce>
__global__ void __launch_bounds__(kRowThreads, 1)
    AddNormKernel(AddNormParams p, const __grid_constant__ Post post,
                  Shots shots) {
  const Place place(p.width);
  const Bf16* terms =
      Pinned(AsBf16(p.terms) + place.Offset(p.term_count * p.width));
  const int offset = Pinned(static_cast<int>(place.Offset(p.width)));
  const int inbox_stride = post.inbox_step * sizeof(Mailbox) / sizeof(Bf16);
  // In two shots, one rank adds up this block's values for all.
  const int owner = Pinned(blockIdx.x % post.ranks);

  AddAndNormalize(p, place, [&] {
    Round round(post);
    const auto deliver = [&](Ranks to, uint4 values) {
      round.Send(to, [&](Bf16* payload) {
        if (place.inside) Store(payload + offset, values);
      });
      round.Signal(to);
    };
    deliver(shots == Shots::kOne ? round.Everyone() : Ranks{owner, 1},
            SumTerms<kAtOnce>(terms, p.width, p.term_count).Pack());
    round.Count();

    if (shots == Shots::kTwo && owner != post.rank) {
      round.AwaitOwner(owner);
      return SumTerms<1>(round.Received(owner) + offset, 0, 1);
    }
    round.AwaitEveryone();
    const uint4 sums =
        SumRanks(round.Received(0) + offset, inbox_stride, post.ranks).Pack();
    if (shots == Shots::kTwo) deliver(round.Everyone(), sums);
    return Octet::Unpack(sums);
  });
}

// Rank r's `words` go to all + r * stride. With kParts, it is sent those at
// mine + r * stride; without, all ranks are sent the same.
template <bool kParts>
__global__ void __launch_bounds__(kGatherThreads)
    GatherKernel(const __grid_constant__ Post post, const uint4* mine,
                 uint4* all, int words, size_t stride) {
  const int first = blockIdx.x * kGatherThreads + threadIdx.x;
  const int step = gridDim.x * kGatherThreads;
  AwaitPreviousKernel();
  Round round(post);
  for (int i = first; i < words; i += step) {
    const auto send = [&](Ranks to, uint4 word) {
      round.Send(to, [=](Bf16* payload) {
        reinterpret_cast<uint4*>(payload)[i] = word;
      });
    };
    if constexpr (kParts) {
#pragma unroll 4
      for (int later = 1; later <= post.ranks; ++later) {
        const int rank = (post.rank + later) % post.ranks;
        send({rank, 1}, mine[rank * stride + i]);
      }
    } else {
      send(round.Everyone(), mine[i]);
    }
  }
  round.Signal(round.Everyone());
  round.Count();
  round.AwaitEveryone();
  for (int i = first; i < words; i += step) {
#pragma unroll 4
    for (int rank = 0; rank < post.ranks; ++rank) {
      all[rank * stride + i] =
          reinterpret_cast<const uint4*>(round.Received(rank))[i];
    }
  }
}

// A block for each multiprocessor is surely resident, so no block can wait for
// a peer's that has yet to find room.
int ResidentBlocks(const Queue& queue) {
  return std::min(queue.gpu().multiprocessors, Mailbox::kMaxBlocks);
}

AddNormParams RowsOf(AddNormParams p, int64_t first, int rows) {
  const auto skip = [first](auto* array, int width) {
    return reinterpret_cast<decltype(array)>(AsBf16(array) + first * width);
  };
  p.rows = rows;
  p.terms = skip(p.terms, p.term_count * p.width);
  p.residual += first * p.width;
  p.out = skip(p.out, p.width);
  if (p.tap.out != nullptr) p.tap.out = skip(p.tap.out, p.tap.out_width);
  return p;
}

template <bool kParts>
void Gather(Queue& queue, const Post& post, const void* mine, void* all,
            size_t bytes) {
  constexpr size_t kMostWords = Mailbox::kValues * sizeof(Bf16) / sizeof(uint4);
  const size_t total = bytes / sizeof(uint4);
  for (size_t first = 0; first < total; first += kMostWords) {
    const int words = std::min(kMostWords, total - first);
    const int blocks =
        std::min(CeilDiv(words, kGatherThreads), ResidentBlocks(queue));
    queue.Launch(GatherKernel<kParts>,
                 {.blocks = dim3(blocks), .threads = kGatherThreads}, post,
                 static_cast<const uint4*>(mine) + first,
                 static_cast<uint4*>(all) + first, words, total);
  }
}

}  // namespace

void ExchangeAddNorm(Queue& queue, const Post& post, Shots shots,
                     const AddNormParams& params) {
  const int most_rows = std::min(ResidentBlocks(queue), kSameBitsRows);
  for (int first = 0; first < params.rows; first += most_rows) {
    const int rows = std::min(most_rows, params.rows - first);
    queue.Launch(params.term_count == kManyTerms ? AddNormKernel<kManyTerms>
                                                 : AddNormKernel<1>,
                 RowGrid(rows, params.width, ResidentBlocks(queue)),
                 RowsOf(params, first, rows), post, shots);
  }
}

void ExchangeGather(Queue& queue, const Post& post, const void* mine, void* all,
                    size_t bytes) {
  Gather</*kParts=*/false>(queue, post, mine, all, bytes);
}

void ExchangeParts(Queue& queue, const Post& post, const void* sent,
                   void* received, size_t bytes) {
  Gather</*kParts=*/true>(queue, post, sent, received, bytes);
}

}  // namespace kdtree::cuda
