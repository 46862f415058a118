// The routed experts for prompts: at the speed of the tensor cores.
//
// A block takes a group of one expert's visits through some of its features.
// The inputs, which all warps need, pass through shared memory. Each weight is
// needed by one warp, so it goes straight to registers, where it is decoded
// once for the whole group. A term's bits do not depend on its group.
//
// A Decoder, such as Int4Decoder, is all that knows the format of the weights.

#include "kernels/cuda/experts.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileVisits = 8;
constexpr int kStages = 2;
constexpr int kStepColumns = 128;  // Of the inputs: one or more panels'.
constexpr int kLinePieces = kStepColumns / 8;  // Of 16 bytes.
static_assert(kThreads == kTileVisits * kLinePieces);

// The most tiles in a group. The sums of many take 192 of a thread's registers.
// Few leave room for a third block, which a short prompt needs to keep memory
// busy.
constexpr int kManyTiles = 12;
constexpr int kFewTiles = 6;

// Registers hold two strips' next group only if its weights have four bits.
template <typename Decoder>
constexpr int kStripsOfWarp = kGroupsOf<Decoder> == 4 ? 2 : 1;

// Places past a group's end repeat its last visit. They store what that one
// does, which is cheaper than asking at every store.
template <int kTiles>
struct PrefillShared {
  // A step's columns. Odd visits have each two scale groups swapped, against
  // bank conflicts.
  uint4 inputs[kStages][kTiles][kTileVisits][kLinePieces];
  alignas(16) int lines[kTileVisits][RoundUp(kTiles, 4)];  // Of HalfJob::x.
};

// `first + line * width`, in one instruction.
template <typename T>
__device__ __forceinline__ T* LineOf(T* first, uint32_t line, uint32_t width) {
  const uint32_t bytes = width * sizeof(T);
  return Pinned(reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(first) +
                                     uint64_t{line} * bytes));
}

// Deals each expert's visits evenly into as few groups as hold them, and lists
// those by falling size, so that the blocks which run together keep step. A
// thread takes an expert.
__global__ void __launch_bounds__(kMaxExperts)
    ListGroupsKernel(ExpertGroups groups, int most_tiles, int most_groups) {
  int* by_size = SharedMemory<int>();
  if (threadIdx.x <= most_tiles) by_size[threadIdx.x] = 0;
  AwaitPreviousKernel();
  const int expert = threadIdx.x;
  const int visits = groups.counters->visits[expert];
  const int tiles = CeilDiv(visits, kTileVisits);
  const int count = CeilDiv(tiles, most_tiles);
  const int size = CeilDiv(tiles, max(count, 1));
  __syncthreads();
  int place = atomicAdd(&by_size[size], count);
  __syncthreads();
  int listed = 0;
  for (int other = 0; other <= most_tiles; ++other) {
    listed += by_size[other];
    if (other > size) place += by_size[other];
  }
  for (int i = 0; i < count; ++i) {
    const int first = tiles * i / count * kTileVisits;
    const int end = min(tiles * (i + 1) / count * kTileVisits, visits);
    groups.listed[place + i] = {
        .expert = expert, .first_visit = first, .visits = end - first};
  }
  for (int i = listed + threadIdx.x; i < most_groups; i += blockDim.x)
    groups.listed[i] = {};
  groups.counters->visits[expert] = 0;
}

// Hands the block its inputs, step after step and then from the first again.
template <Half kHalf, int kTiles>
class InputRing {
 public:
  __device__ __forceinline__ InputRing(const HalfJob& job, int visits,
                                       int passes)
      : job_(job),
        visits_(visits),
        steps_(CeilDiv(job.x_width, kStepColumns)),
        // Inputs that just fill the stages stay there.
        unread_(steps_ == kStages ? kStages : steps_ * passes) {
    Fetch(0);
  }

  // Returns the lane's pieces of `step`, for the first tile.
  __device__ __forceinline__ const uint4* Await(int step) {
    const uint4* line = shared().inputs[stage_][0][Lane() / 4];
    stage_ ^= 1;
    if (kHalf == Half::kUp || unread_ > 0) {
      AwaitCopies<0>();
      __syncthreads();
      if (--unread_ > 0)
        Fetch(kHalf == Half::kUp || step + 1 < steps_ ? step + 1 : 0);
    }
    return line + threadIdx.x % 4;
  }

 private:
  __device__ static auto& shared() {
    return *SharedMemory<PrefillShared<kTiles>>();
  }

  // A thread copies one piece of each tile.
  __device__ __forceinline__ void Fetch(int step) {
    constexpr int kAskEvery = kTiles / 3;
    const int visit = threadIdx.x / kLinePieces;
    const int piece = threadIdx.x % kLinePieces;
    const int column = step * kStepColumns + piece * 8;
    const bool present = kHalf == Half::kUp || column < job_.x_width;
    const Bf16* from = Pinned(job_.x + (present ? column : 0));
    int lines[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) lines[i] = shared().lines[visit][i];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      if (i > 0 && i % kAskEvery == 0 && i * kTileVisits >= visits_) break;
      CopyAsync(&shared().inputs[stage_][i][visit][piece ^ visit % 2 * 4],
                LineOf(from, lines[i], job_.x_width), present);
    }
    CommitCopies();
  }

  const HalfJob& job_;
  int visits_;
  int steps_;
  int unread_;  // Steps that are yet to be awaited.
  int stage_ = 0;
};

// Asking costs half as much as a tile does, so among many it is not done at
// every one.
template <int kTiles>
__device__ __forceinline__ bool EndsBefore(int tile, int visits) {
  const bool asks = kTiles == kFewTiles || tile % 2 == 0 || tile + 1 == kTiles;
  return tile > 1 && asks && tile * kTileVisits >= visits;
}

// One scale group. `inputs` is the lane's piece for the first tile.
template <int kWarpStrips, int kTiles>
__device__ __forceinline__ void Multiply(
    const GroupOperands (&weights)[kWarpStrips], const uint4* inputs,
    int visits, StripSums (&sums)[kWarpStrips][kTiles]) {
  uint4 next = LoadSharedAhead(inputs);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (EndsBefore<kTiles>(tile, visits)) break;
    const uint4 x = next;
    if (tile + 1 < kTiles)
      next = LoadSharedAhead(inputs + (tile + 1) * kTileVisits * kLinePieces);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) sums[s][tile].Add(weights[s], x);
  }
}

// Up applies Decoder::kUnit for both halves, so down need not multiply its
// terms by it.
template <typename Decoder, Half kHalf, int kWarpStrips, int kTiles>
__device__ __forceinline__ void StoreSums(
    const HalfJob& job, const PrefillGroup& group, int first_strip,
    const StripSums (&sums)[kWarpStrips][kTiles]) {
  constexpr int kStripOutputs = kPanelFeatures / (kHalf == Half::kUp ? 2 : 1);
  const Visit* visits = job.groups.VisitsOf(group.expert) + group.first_visit;
  const float2 gains = job.GainsOf<Decoder>(group.expert);
  const int lane = Lane();
  Bf16* first = Pinned(job.out + first_strip * kStripOutputs +
                       lane / 4 * kStripOutputs / 8);
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (i % 2 == 0 && EndsBefore<kTiles>(i / 2, group.visits)) break;
    const int place = lane % 4 * 2 + i % 2;
    const Visit* visit =
        visits + min(i / 2 * kTileVisits + place, group.visits - 1);
    const int term =
        kHalf == Half::kUp
            ? __ldg(&visit->term)
            : SharedMemory<PrefillShared<kTiles>>()->lines[place][i / 2];
    Bf16* out = LineOf(first, term, job.out_width);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      const auto& [low, high] = sums[s][i / 2];
      const float4 values =
          (i % 2 == 0 ? float4{low.x, low.z, high.x, high.z}
                      : float4{low.y, low.w, high.y, high.w}) *
          float4{gains.x, gains.y, gains.x, gains.y};
      if constexpr (kHalf == Half::kUp) {
        const auto [gate, up, next_gate, next_up] = values * Decoder::kUnit;
        const float weight = __ldg(&visit->weight) * Decoder::kUnit;
        Store(out + s * kStripOutputs,
              PackPair(weight * Swiglu(gate, up),
                       weight * Swiglu(next_gate, next_up)));
      } else {
        Store(out + s * kStripOutputs, PackFour(values));
      }
    }
  }
}

// The block makes up to `passes` over the columns, each for kBlockStrips.
template <typename Decoder, Half kHalf, int kTiles>
__device__ __forceinline__ void MultiplyGroup(const HalfJob& job,
                                              const PrefillGroup& members,
                                              int passes) {
  constexpr int kWarpStrips = kStripsOfWarp<Decoder>;
  constexpr int kBlockStrips = kWarps * kWarpStrips;
  constexpr int kGroups = kGroupsOf<Decoder>;
  constexpr int kStepPanels = kStepColumns / PanelColumns(Decoder::kFormat);
  const auto load = [](const uint4* codes) { return LoadWeights(codes); };
  const int block_strip = blockIdx.x * passes * kBlockStrips;
  if (kHalf == Half::kDown)
    passes = min(passes, CeilDiv(job.strips - block_strip, kBlockStrips));
  int strip = block_strip + WarpIndex() * kWarpStrips;
  // Strips come in pairs, whose panels are always this far apart.
  const int apart = kHalf == Half::kUp ? job.depth : 1;
  const auto panels_at = [&, all = job.PanelsOf<Decoder>(members.expert)](
                             int strip, int panel) {
    if (panel == job.depth) panel = 0, strip += kBlockStrips;
    return all + PanelIndex<Decoder::kFormat, kHalf>(
                     min(strip, job.strips - kWarpStrips), panel, job.strips,
                     job.depth);
  };
  const typename Decoder::Panel* panels = panels_at(strip, 0);
  typename Decoder::Packed packed[kWarpStrips];
#pragma unroll
  for (int s = 0; s < kWarpStrips; ++s)
    packed[s] = Decoder::Fetch(panels[s * apart], 0, load);
  InputRing<kHalf, kTiles> ring(job, members.visits, passes);
  for (; passes > 0; --passes, strip += kBlockStrips) {
    StripSums sums[kWarpStrips][kTiles];
    const uint4* inputs = nullptr;
    for (int panel = 0; panel < job.depth; ++panel) {
      if (panel % kStepPanels == 0) inputs = ring.Await(panel / kStepPanels);
      // Down's panels follow up's, so there is always another.
      const auto* later =
          kHalf == Half::kUp ? panels + 1 : panels_at(strip, panel + 1);
      if (ElectLane()) {
        if (kHalf == Half::kDown) {
          PrefetchToL2(later, kWarpStrips * sizeof(*later));
        } else {
          for (int s = 0; s < kWarpStrips; ++s)
            PrefetchToL2(later + s * apart, sizeof(*later));
        }
      }
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        GroupOperands weights[kWarpStrips];
        if (group + 1 == kGroups) panels = later;
#pragma unroll
        for (int s = 0; s < kWarpStrips; ++s) {
          weights[s] = Decoder::Decode(packed[s]);
          packed[s] =
              Decoder::Fetch(panels[s * apart], (group + 1) % kGroups, load);
        }
        const int place = panel % kStepPanels * kGroups + group;
        Multiply(weights, inputs + (place ^ threadIdx.x / 4 % 2) * 4,
                 members.visits, sums);
      }
    }
    if (strip < job.strips)
      StoreSums<Decoder, kHalf>(job, members, strip, sums);
  }
}

// A block of down waits only for its own group's `up_blocks`, which have all
// started by then. So it fills the room that the last of them leave. The last
// blocks wait for all of up, on behalf of the kernels that follow.
template <typename Decoder, Half kHalf, int kTiles>
__global__ void __launch_bounds__(kThreads, kTiles == kManyTiles ? 2 : 3)
    PrefillExpertsKernel(const __grid_constant__ HalfJob job, int passes,
                         int up_blocks) {
  if (kHalf == Half::kUp || blockIdx.y + 1 == gridDim.y) AwaitEarlierKernels();
  StartNextKernel();
  PrefillGroup& listed = job.groups.listed[blockIdx.y];
  // Warp-uniform in the compiler's eyes, so that addresses take no registers.
  const PrefillGroup group = {
      .expert = __reduce_max_sync(kAllLanes, listed.expert),
      .first_visit = __reduce_max_sync(kAllLanes, listed.first_visit),
      .visits = __reduce_max_sync(kAllLanes, listed.visits)};
  if (group.visits == 0) return;
  if (const int i = threadIdx.x; i < kTiles * kTileVisits) {
    const Visit* visits = job.groups.VisitsOf(group.expert) + group.first_visit;
    SharedMemory<PrefillShared<kTiles>>()
        ->lines[i % kTileVisits][i / kTileVisits] =
        InputOf(kHalf, visits[min(i, group.visits - 1)]);
  }
  // A whole warp waits, for the same reason.
  if (kHalf == Half::kDown && WarpIndex() == kWarps - 1)
    AwaitSignals(&listed.finished_blocks, up_blocks);
  __syncthreads();
  MultiplyGroup<Decoder, kHalf, kTiles>(job, group,
                                        kHalf == Half::kUp ? 1 : passes);
  if (kHalf == Half::kDown) return;
  __syncthreads();
  if (threadIdx.x == 0) Signal(&listed.finished_blocks);
}

template <typename Decoder, int kTiles>
void LaunchHalves(Queue& queue, const MoeParams& moe,
                  const ExpertGroups& groups, Bf16* activations) {
  // Panels enough to repay a block's start, and few enough for the blocks to
  // end at about the same time.
  constexpr int kBlockPanels = 16;
  constexpr int kBlockStrips = kWarps * kStripsOfWarp<Decoder>;
  const HalfJob up = JobOf(Half::kUp, moe, groups, activations);
  const HalfJob down = JobOf(Half::kDown, moe, groups, activations);
  const int up_blocks = CeilDiv(up.strips, kBlockStrips);
  const int passes = CeilDiv(down.strips, kBlockStrips);
  const int down_blocks = CeilDiv(passes, CeilDiv(kBlockPanels, down.depth));
  const int most_groups =
      MaxExpertGroups(moe.batch.size * moe.weights.top_k,
                      moe.weights.routed.experts, kTiles * kTileVisits);
  const auto grid = [&](int blocks) {
    return Grid{.blocks = dim3(blocks, most_groups),
                .threads = kThreads,
                .shared_bytes = sizeof(PrefillShared<kTiles>)};
  };
  queue.Launch(ListGroupsKernel,
               {.blocks = dim3(1),
                .threads = kMaxExperts,
                .shared_bytes = sizeof(int[kTiles + 1])},
               groups, kTiles, most_groups);
  queue.Launch(PrefillExpertsKernel<Decoder, Half::kUp, kTiles>,
               grid(up_blocks), up, /*passes=*/1, up_blocks);
  queue.Launch(PrefillExpertsKernel<Decoder, Half::kDown, kTiles>,
               grid(down_blocks), down, CeilDiv(passes, down_blocks),
               up_blocks);
}

}  // namespace

void PrefillExperts(Queue& queue, const MoeParams& moe,
                    const ExpertGroups& groups, Bf16* activations) {
  // Two blocks fit on sm_120, where each also takes 1 KB for itself.
  static_assert(2 * sizeof(PrefillShared<kManyTiles>) + 1024 <=
                kMaxSharedBytes);
  const ExpertBank& bank = moe.weights.routed;
  const bool few = moe.batch.size * moe.weights.top_k <=
                   bank.experts * kFewTiles * kTileVisits * 3 / 4;
  WithDecoder(bank.format, [&]<typename Decoder>(Decoder) {
    (few ? LaunchHalves<Decoder, kFewTiles>
         : LaunchHalves<Decoder, kManyTiles>)(queue, moe, groups, activations);
  });
}

}  // namespace kdtree::cuda
