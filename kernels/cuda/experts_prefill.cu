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
constexpr int kTiles = 12;  // Their sums take 192 of a thread's registers.
constexpr int kGroupVisits = kTiles * kTileVisits;
constexpr int kStages = 2;
constexpr int kStepColumns = 128;  // Of the inputs: one or more panels'.
constexpr int kLinePieces = kStepColumns / 8;  // Of 16 bytes.

// Registers hold two strips' next group only if its weights have four bits.
template <typename Decoder>
constexpr int kStripsOfWarp = kGroupsOf<Decoder> == 4 ? 2 : 1;

// The block copies so many lines of inputs at once, and each thread so many.
constexpr int kLinesAtOnce = kThreads / kLinePieces;
constexpr int kThreadLines = kGroupVisits / kLinesAtOnce;

// Places past a group's end repeat its last visit. They store what that one
// does, which is cheaper than asking at every store.
struct PrefillShared {
  // A step's columns. Odd visits have each two scale groups swapped, against
  // bank conflicts.
  uint4 inputs[kStages][kGroupVisits][kLinePieces];
  int lines[kLinesAtOnce][kThreadLines];
  int terms[kGroupVisits];
  float weights[kGroupVisits];
};

// `first + line * width`, in one instruction.
template <typename T>
__device__ __forceinline__ T* LineOf(T* first, uint32_t line, uint32_t width) {
  const uint32_t bytes = width * sizeof(T);
  return Pinned(reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(first) +
                                     uint64_t{line} * bytes));
}

struct Group {
  int expert = 0;
  int first_visit = 0;
  int visits = 0;  // 0 past the last group.
};

// Each expert's visits are dealt evenly into as few groups as hold them. These
// are numbered expert by expert, so those that share weights run together.
__device__ Group FindGroup(const RouteCounters& counters, int index) {
  constexpr int kLaneExperts = kMaxExperts / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int32_t* counts = counters.visits + lane * kLaneExperts;
  int mine = 0;
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i)
    mine += CeilDiv(counts[i], kGroupVisits);
  int so_far = mine;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, so_far, distance);
    if (lane >= distance) so_far += earlier;
  }
  index -= so_far - mine;
  Group group;
  for (int i = 0; index >= 0 && index < mine; ++i) {
    const int tiles = CeilDiv(counts[i], kTileVisits);
    const int groups = CeilDiv(tiles, kTiles);
    if (index < groups) {
      const int first = tiles * index / groups * kTileVisits;
      const int end = tiles * (index + 1) / groups * kTileVisits;
      group = {lane * kLaneExperts + i, first, min(end, counts[i]) - first};
    }
    index -= groups;
    mine -= groups;
  }
  return {__reduce_max_sync(kAllLanes, group.expert),
          __reduce_max_sync(kAllLanes, group.first_visit),
          __reduce_max_sync(kAllLanes, group.visits)};
}

// Hands the block its inputs, step after step and then from the first again.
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
    const uint4* line = shared().inputs[stage_][threadIdx.x % kWarpSize / 4];
    stage_ ^= 1;
    if (unread_ > 0) {
      AwaitCopies<0>();
      __syncthreads();
      if (--unread_ > 0) Fetch(step + 1 < steps_ ? step + 1 : 0);
    }
    return line + threadIdx.x % 4;
  }

 private:
  __device__ static PrefillShared& shared() {
    return *SharedMemory<PrefillShared>();
  }

  __device__ __forceinline__ void Fetch(int step) {
    const int first = threadIdx.x / kLinePieces;
    const int piece = threadIdx.x % kLinePieces;
    const int column = step * kStepColumns + piece * 8;
    const bool present = column < job_.x_width;
    const Bf16* from = Pinned(job_.x + (present ? column : 0));
    int lines[kThreadLines];
#pragma unroll
    for (int i = 0; i < kThreadLines; ++i) lines[i] = shared().lines[first][i];
    uint4* to = &shared().inputs[stage_][first][piece ^ first % 2 * 4];
#pragma unroll
    for (int i = 0; i < kThreadLines; ++i) {
      const int visit = i * kLinesAtOnce;
      if (visit > 0 && visit % 32 == 0 && visit >= visits_) break;
      CopyAsync(to + visit * kLinePieces, LineOf(from, lines[i], job_.x_width),
                present);
    }
    CommitCopies();
  }

  const HalfJob& job_;
  int visits_;
  int steps_;
  int unread_;  // Steps that are yet to be awaited.
  int stage_ = 0;
};

// Asking costs half as much as a tile does, so it is not done at every one.
__device__ __forceinline__ bool EndsBefore(int tile, int visits) {
  const bool asks = tile % 2 == 0 || tile == 11;
  return tile > 0 && asks && tile * kTileVisits >= visits;
}

// One scale group. `inputs` is the lane's piece for the first tile.
template <int kWarpStrips>
__device__ __forceinline__ void Multiply(
    const GroupOperands (&weights)[kWarpStrips], const uint4* inputs,
    int visits, StripSums (&sums)[kWarpStrips][kTiles]) {
  uint4 next = LoadSharedAhead(inputs);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (EndsBefore(tile, visits)) break;
    const uint4 x = next;
    if (tile + 1 < kTiles)
      next = LoadSharedAhead(inputs + (tile + 1) * kTileVisits * kLinePieces);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) sums[s][tile].Add(weights[s], x);
  }
}

// The activations take up the `unit` of both halves, which saves the terms a
// multiplication each.
template <Half kHalf, int kWarpStrips>
__device__ __forceinline__ void StoreSums(
    const HalfJob& job, int visits, int first_strip, float unit, float2 gains,
    const StripSums (&sums)[kWarpStrips][kTiles]) {
  constexpr int kStripOutputs = kPanelFeatures / (kHalf == Half::kUp ? 2 : 1);
  const PrefillShared& shared = *SharedMemory<PrefillShared>();
  const int lane = threadIdx.x % kWarpSize;
  Bf16* first = Pinned(job.out + first_strip * kStripOutputs +
                       lane / 4 * kStripOutputs / 8);
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (i % 2 == 0 && EndsBefore(i / 2, visits)) break;
    const int visit = i / 2 * kTileVisits + lane % 4 * 2 + i % 2;
    Bf16* out = LineOf(first, shared.terms[visit], job.out_width);
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      const auto& [low, high] = sums[s][i / 2];
      const float4 values =
          (i % 2 == 0 ? float4{low.x, low.z, high.x, high.z}
                      : float4{low.y, low.w, high.y, high.w}) *
          float4{gains.x, gains.y, gains.x, gains.y};
      if constexpr (kHalf == Half::kUp) {
        const auto [gate, up, next_gate, next_up] = values * unit;
        const float weight = shared.weights[visit] * unit;
        Store(out + s * kStripOutputs,
              PackPair(weight * Swiglu(gate, up),
                       weight * Swiglu(next_gate, next_up)));
      } else {
        Store(out + s * kStripOutputs, PackFour(values));
      }
    }
  }
}

// A block makes up to `passes` over the columns, each for kBlockStrips.
template <typename Decoder, Half kHalf>
__global__ void __launch_bounds__(kThreads, 2)
    PrefillExpertsKernel(const __grid_constant__ HalfJob job, int passes) {
  constexpr int kWarpStrips = kStripsOfWarp<Decoder>;
  constexpr int kBlockStrips = kWarps * kWarpStrips;
  constexpr int kGroups = kGroupsOf<Decoder>;
  constexpr int kStepPanels = kStepColumns / PanelColumns(Decoder::kFormat);
  const auto load = [](const uint4* codes) { return LoadWeights(codes); };
  AwaitPreviousKernel();
  const auto [expert, first_visit, visits] =
      FindGroup(*job.groups.counters, blockIdx.y);
  if (visits == 0) return;
  PrefillShared& shared = *SharedMemory<PrefillShared>();
  for (int i = threadIdx.x; i < kGroupVisits; i += kThreads) {
    const Visit visit =
        job.groups.VisitsOf(expert)[first_visit + min(i, visits - 1)];
    shared.lines[i % kLinesAtOnce][i / kLinesAtOnce] = InputOf<kHalf>(visit);
    shared.terms[i] = visit.term;
    shared.weights[i] = visit.weight;
  }
  __syncthreads();

  const int block_strip = blockIdx.x * passes * kBlockStrips;
  passes = min(passes, CeilDiv(job.strips - block_strip, kBlockStrips));
  int strip = block_strip + WarpIndex() * kWarpStrips;
  // Strips come in pairs, whose panels are always this far apart.
  const int apart = kHalf == Half::kUp ? job.depth : 1;
  const auto panels_at = [&, all = job.PanelsOf<Decoder>(expert)](int strip,
                                                                  int panel) {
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
  InputRing ring(job, visits, passes);
  for (; passes > 0; --passes, strip += kBlockStrips) {
    StripSums sums[kWarpStrips][kTiles];
    const uint4* inputs = nullptr;
    for (int panel = 0; panel < job.depth; ++panel) {
      if (panel % kStepPanels == 0) inputs = ring.Await(panel / kStepPanels);
      const auto* later = panels_at(strip, panel + 1);
      if (threadIdx.x % kWarpSize == 0) {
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
        Multiply(weights, inputs + (place ^ threadIdx.x / 4 % 2) * 4, visits,
                 sums);
      }
    }
    if (strip < job.strips)
      StoreSums<kHalf>(job, visits, strip, Decoder::kUnit,
                       job.GainsOf<Decoder>(expert), sums);
  }
}

template <typename Decoder, Half kHalf>
void LaunchHalf(Queue& queue, const MoeParams& moe, const ExpertGroups& groups,
                Bf16* activations) {
  // Panels enough to repay a block's start, and few enough for the blocks to
  // end at about the same time.
  constexpr int kBlockPanels = 16;
  const HalfJob job = JobOf(kHalf, moe, groups, activations);
  const int all_passes = CeilDiv(job.strips, kWarps * kStripsOfWarp<Decoder>);
  const int blocks = CeilDiv(all_passes, CeilDiv(kBlockPanels, job.depth));
  const int most_groups =
      MaxExpertGroups(moe.batch.size * moe.weights.top_k,
                      moe.weights.routed.experts, kGroupVisits);
  queue.Launch(PrefillExpertsKernel<Decoder, kHalf>,
               {.blocks = dim3(blocks, most_groups),
                .threads = kThreads,
                .shared_bytes = sizeof(PrefillShared)},
               job, CeilDiv(all_passes, blocks));
}

}  // namespace

void PrefillExperts(Queue& queue, const MoeParams& moe,
                    const ExpertGroups& groups, Bf16* activations) {
  WithDecoder(moe.weights.routed.format, [&]<typename Decoder>(Decoder) {
    LaunchHalf<Decoder, Half::kUp>(queue, moe, groups, activations);
    LaunchHalf<Decoder, Half::kDown>(queue, moe, groups, activations);
  });
  queue.Note(cudaMemsetAsync(groups.counters, 0, sizeof(RouteCounters),
                             queue.stream()));
}

}  // namespace kdtree::cuda
