// The routed experts for decoding: W4A16 at the speed of memory.
//
// One launch does both halves, so that the stream of weights never pauses. The
// work is cut into tasks, all of up's and then all of down's, which the blocks
// take in turn. Within a block the warps have three roles:
//   - one fetches each task's panels, a stage at a time, into a ring;
//   - kStagePanels multiply, each one panel of every stage;
//   - one adds up the results of up, and holds down back until all the
//     activations of its group, from any block, exist.
// So all blocks must be resident at once.

#include <algorithm>

#include "kernels/cuda/experts.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kFetcher = kStagePanels;
constexpr int kFinisher = kStagePanels + 1;
constexpr int kThreads = (kStagePanels + 2) * kWarpSize;
constexpr int kStages = 3;
constexpr int kTaskSlots = 8;  // More than the fetcher can be ahead.

// A task of up is one strip, whose panels are dealt over the warps. A task of
// down is some bands, each with a strip for every warp.
struct DecodeJob {
  HalfJob up;
  HalfJob down;

  int task_bands = 0;
  int down_parts = 0;  // Tasks for each group.
};

struct Task {
  Visit visits[kDecodeGroupSize];
  int visit_count;
  int group;
  int part;
};

struct DecodeShared {
  Int4Panel stages[kStages][kStagePanels];
  Task tasks[kTaskSlots];
  // Undecoded::Offset. As a constant, each use would copy it to new registers.
  uint4 zero;
  Barrier filled[kStages];
  Barrier drained[kStages];
  Barrier announced[kTaskSlots];  // By task.
  Barrier summed[kTaskSlots];     // By task of up.
  Barrier cleared[kTaskSlots];    // By task of down.
};

// The n-th use of a ring of barriers.
__device__ __forceinline__ Barrier& Nth(Barrier (&ring)[kTaskSlots], int n) {
  return ring[n & (kTaskSlots - 1)];
}
__device__ __forceinline__ void AwaitNth(Barrier (&ring)[kTaskSlots], int n) {
  Nth(ring, n).Await((n & kTaskSlots) != 0);
}

__device__ __forceinline__ const Task& AwaitTask(DecodeShared& shared, int n) {
  AwaitNth(shared.announced, n);
  return shared.tasks[n & (kTaskSlots - 1)];
}

struct RingPlace {
  int stage = 0;
  int parity = 0;

  __device__ __forceinline__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Where each half's tasks end, in the numbering of the whole grid.
struct TaskEnds {
  int up;
  int down;
};

__device__ __forceinline__ int TaskNumber(int n) {
  return blockIdx.x + n * gridDim.x;
}
__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

__device__ __forceinline__ int StagesOfUp(const DecodeJob& job) {
  return CeilDiv(job.up.depth, kStagePanels);
}

// Leaves the counters at zero for the next layer, once no block needs them.
__device__ __forceinline__ void ResetIfLast(RouteCounters& counters) {
  int finished = 0;
  if (Lane() == 0) finished = atomicAdd(&counters.finished_blocks, 1) + 1;
  if (__shfl_sync(kAllLanes, finished, 0) != gridDim.x) return;
  for (int i = Lane(); i < kMaxExperts; i += kWarpSize) counters.visits[i] = 0;

  counters.groups = 0;
  counters.finished_blocks = 0;
}

// Each lane looks up one of the block's next 32 tasks, and then they take
// turns. `head` is that of `likely_group`: the lane's first, if its task is one
// of up.
__device__ __forceinline__ void Fetch(const DecodeJob& job,
                                      DecodeShared& shared, TaskEnds ends,
                                      int likely_group, GroupHead head) {
  const ExpertGroups& groups = job.up.groups;
  RingPlace place = {.parity = 1};  // The first round finds the ring drained.
  for (int first = 0; TaskNumber(first) < ends.down; first += kWarpSize) {
    const int number = min(TaskNumber(first + Lane()), ends.down - 1);
    const bool is_up = number < ends.up;
    const HalfJob& half = is_up ? job.up : job.down;
    const int parts = is_up ? job.up.strips : job.down_parts;
    const int index = is_up ? number : number - ends.up;
    const int group = first == 0 && is_up ? likely_group : index / parts;
    const int part = index - group * parts;
    if (first > 0 || !is_up) head = groups.heads[group];
    const int expert_visits = groups.counters->visits[head.expert];

    for (int n = first; n < first + kWarpSize && TaskNumber(n) < ends.down;
         ++n) {
      if (Lane() == n - first) {
        Task& task = shared.tasks[n & (kTaskSlots - 1)];
        Barrier& announced = Nth(shared.announced, n);
        task.visit_count =
            min(kDecodeGroupSize, expert_visits - head.first_visit);
        task.group = group;
        task.part = part;
        announced.ArriveExpecting(sizeof(task.visits));
        announced.Copy(task.visits, groups.VisitsOf(head), sizeof(task.visits),
                       CachePolicy(/*read_once=*/false));

        // A task's panels lie in the order in which they are used.
        const int strip = is_up ? part : part * job.task_bands * kStagePanels;
        const Int4Panel* from = half.PanelsOf(head.expert) + strip * half.depth;
        const int strips =
            min(job.task_bands * kStagePanels, half.strips - strip);
        const int repeats = is_up ? 1 : half.depth;
#pragma unroll 1
        for (int left = is_up ? half.depth : strips; left > 0;
             left -= kStagePanels) {
          const int panels = min(left, kStagePanels);
#pragma unroll 1
          for (int i = 0; i < repeats; ++i, from += panels, place.Advance()) {
            shared.drained[place.stage].Await(place.parity);
            Barrier& filled = shared.filled[place.stage];
            filled.ArriveExpecting(panels * sizeof(Int4Panel));
            filled.Copy(shared.stages[place.stage], from,
                        panels * sizeof(Int4Panel),
                        CachePolicy(/*read_once=*/true));
          }
        }
      }
      place.stage = __shfl_sync(kAllLanes, place.stage, n - first);
      place.parity = __shfl_sync(kAllLanes, place.parity, n - first);
    }
  }
  // Any sooner, and the next kernels' weights would queue before these.
  StartNextKernel();
  ResetIfLast(*groups.counters);
}

// A lane's inputs for one panel, ready to multiply.
struct Inputs {
  uint4 parts[kPanelGroups];

  __device__ __forceinline__ void Multiply(const Int4Panel& panel, uint4 zero,
                                           StripSums& sums) const {
#pragma unroll
    for (int i = 0; i < kPanelGroups; ++i) {
      const uint4 x = parts[i];
      float4 offset = {};
      Mma(offset, zero, x.x, x.y);
      Mma(offset, zero, x.z, x.w);
      StripSums group = {offset, offset};
      group.Add(Undecoded::Codes(panel.codes[i][Lane()]), x);
      const float4 scale = UnpackFour(panel.scales[Lane() / 4][i]);
      const auto add = [](float4& to, float4 from, float even, float odd) {
        to = {fmaf(from.x, even, to.x), fmaf(from.y, even, to.y),
              fmaf(from.z, odd, to.z), fmaf(from.w, odd, to.w)};
      };
      add(sums.low, group.low, scale.x, scale.y);
      add(sums.high, group.high, scale.z, scale.w);
    }
  }
};

// Loads a lane's inputs a whole stage before they are needed. The sums of an
// empty place are never stored, so it loads nothing.
class InputReader {
 public:
  template <Half kHalf>
  __device__ __forceinline__ void Aim(const HalfJob& job, const Task& task) {
    const int visit = Lane() / 4;
    line_ = job.x + InputOf<kHalf>(task.visits[visit]) * job.x_width +
            Lane() % 4 * 8;
    width_ = visit < task.visit_count ? job.x_width : 0;
  }

  // Past the end of a line of down, where the scales are zero, the panel's
  // first part stands in.
  template <Half kHalf>
  __device__ __forceinline__ void Request(int column) {
    const Bf16* first = line_ + column;
#pragma unroll
    for (int i = 0; i < kPanelGroups; ++i) {
      const bool exists =
          kHalf == Half::kUp || i * kInt4Group < width_ - column;
      LoadAhead(parts_[i], exists ? first + i * kInt4Group : first,
                column < width_);
    }
  }

  __device__ __forceinline__ Inputs Take() const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kPanelGroups; ++i)
      inputs.parts[i] = Undecoded::Inputs(parts_[i]);
    return inputs;
  }

 private:
  uint4 parts_[kPanelGroups] = {};
  const Bf16* line_;
  int width_;
};

__device__ __forceinline__ StripSums InTrueUnits(const StripSums& sums) {
  return {sums.low * Undecoded::kUnit, sums.high * Undecoded::kUnit};
}

// A warp leaves its sums of up where its last panel was.
__device__ __forceinline__ float4* SumsIn(Int4Panel& panel) {
  return reinterpret_cast<float4*>(&panel) + Lane();
}

// Barriers count lanes. One speaks for a warp that has only read.
__device__ __forceinline__ void ArriveAsWarp(Barrier& barrier) {
  __syncwarp();
  if (Lane() == 0) barrier.Arrive(kWarpSize);
}

// In both halves, a task's last stage already loads the next task's inputs.
// Returns how many tasks it took.
__device__ __forceinline__ int MultiplyUp(const DecodeJob& job,
                                          DecodeShared& shared, int end,
                                          int warp, RingPlace& place) {
  constexpr int kStageColumns = kStagePanels * kPanelColumns;
  const HalfJob& up = job.up;
  if (TaskNumber(0) >= end) return 0;
  const uint4 zero = shared.zero;
  const int first_column = warp * kPanelColumns;
  InputReader reader;
  reader.Aim<Half::kUp>(up, AwaitTask(shared, 0));
  reader.Request<Half::kUp>(first_column);
  int n = 0;
  for (; TaskNumber(n) < end; ++n) {
    StripSums sums;
    int column = first_column;
#pragma unroll 1
    for (int left = up.x_width; left > 0; place.Advance()) {
      Int4Panel& panel = shared.stages[place.stage][warp];
      const Inputs x = reader.Take();
      const bool exists = first_column < left;
      left -= kStageColumns;
      column += kStageColumns;
      if (left <= 0 && TaskNumber(n + 1) < end) {
        reader.Aim<Half::kUp>(up, AwaitTask(shared, n + 1));
        column = first_column;
      }
      reader.Request<Half::kUp>(column);
      shared.filled[place.stage].Await(place.parity);
      if (exists) x.Multiply(panel, zero, sums);
      if (left <= 0) {
        __syncwarp();
        SumsIn(panel)[0] = sums.low;
        SumsIn(panel)[kWarpSize] = sums.high;
        Nth(shared.summed, n).Arrive(1);
      } else {
        ArriveAsWarp(shared.drained[place.stage]);
      }
    }
  }
  return n;
}

__device__ __forceinline__ void MultiplyDown(const DecodeJob& job,
                                             DecodeShared& shared, int end,
                                             int warp, RingPlace place,
                                             int ups) {
  const HalfJob& down = job.down;
  if (TaskNumber(ups) >= end) return;
  const uint4 zero = shared.zero;
  InputReader reader;
  const auto aim = [&](int n) {
    const Task& task = AwaitTask(shared, n);
    AwaitNth(shared.cleared, n - ups);
    reader.Aim<Half::kDown>(down, task);
  };
  aim(ups);
  reader.Request<Half::kDown>(0);
  for (int n = ups; TaskNumber(n) < end; ++n) {
    const Task& task = shared.tasks[n & (kTaskSlots - 1)];
    const int first = task.part * job.task_bands * kStagePanels;
    const int last = min(first + job.task_bands * kStagePanels, down.strips);
#pragma unroll 1
    for (int band = first; band < last; band += kStagePanels) {
      const bool exists = band + warp < last;
      const bool moves_on =
          band + kStagePanels >= last && TaskNumber(n + 1) < end;
      StripSums sums;
      int column = 0;
#pragma unroll 1
      do {
        const Inputs x = reader.Take();
        column += kPanelColumns;
        if (column >= down.x_width) {
          column = 0;
          if (moves_on) aim(n + 1);
        }
        reader.Request<Half::kDown>(column);
        shared.filled[place.stage].Await(place.parity);
        if (exists) x.Multiply(shared.stages[place.stage][warp], zero, sums);
        ArriveAsWarp(shared.drained[place.stage]);
        place.Advance();
      } while (column > 0);
      if (exists)
        StoreStrip<Half::kDown>(down, task.visits, task.visit_count,
                                band + warp, InTrueUnits(sums));
    }
  }
}

__device__ __forceinline__ void Finish(const DecodeJob& job,
                                       DecodeShared& shared, TaskEnds ends) {
  GroupHead* const heads = job.up.groups.heads;
  int n = 0;
  for (; TaskNumber(n) < ends.up; ++n) {
    const Task& task = AwaitTask(shared, n);
    const int stage = ((n + 1) * StagesOfUp(job) - 1) % kStages;
    AwaitNth(shared.summed, n);
    StripSums total;
#pragma unroll
    for (Int4Panel& panel : shared.stages[stage]) {
      total = {total.low + SumsIn(panel)[0],
               total.high + SumsIn(panel)[kWarpSize]};
    }
    FenceBeforeBulkCopy();
    shared.drained[stage].Arrive(kStagePanels);
    StoreStrip<Half::kUp>(job.up, task.visits, task.visit_count, task.part,
                          InTrueUnits(total));
    __syncwarp();
    if (Lane() == 0) Signal(&heads[task.group].finished_strips);
  }
  for (const int ups = n; TaskNumber(n) < ends.down && Lane() == 0; ++n) {
    AwaitSignals(&heads[AwaitTask(shared, n).group].finished_strips,
                 job.up.strips);
    Nth(shared.cleared, n - ups).Arrive(1);
  }
}

// Few enough registers that the all-reduce and the next product can start
// beside it, and too many for a second block of its own.
__global__ void __maxnreg__(80)
    DecodeExpertsKernel(const __grid_constant__ DecodeJob job) {
  DecodeShared& shared = *PinnedSharedMemory<DecodeShared>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].Init(1);
    shared.drained[threadIdx.x].Init(kStagePanels * kWarpSize);
  }
  if (threadIdx.x < kTaskSlots) {
    shared.announced[threadIdx.x].Init(1);
    shared.summed[threadIdx.x].Init(kStagePanels * kWarpSize);
    shared.cleared[threadIdx.x].Init(1);
  }
  if (threadIdx.x == 0) shared.zero = Undecoded::Offset();
  const int warp = WarpIndex();
  const int likely_group =
      Pinned(min(TaskNumber(Lane()) / job.up.strips, job.up.most_groups - 1));
  AwaitEarlierKernels();

  const GroupHead head =
      warp == kFetcher ? job.up.groups.heads[likely_group] : GroupHead{};
  const int groups = job.up.groups.counters->groups;
  const TaskEnds ends = {groups * job.up.strips,
                         groups * (job.up.strips + job.down_parts)};
  // After this the barriers exist, and the fetcher may reset the counters.
  if (!__syncthreads_or(groups > 0)) return;
  if (warp == kFetcher) return Fetch(job, shared, ends, likely_group, head);
  if (warp == kFinisher) return Finish(job, shared, ends);
  RingPlace place;
  const int ups = MultiplyUp(job, shared, ends.up, warp, place);
  MultiplyDown(job, shared, ends.down, warp, place, ups);
}

}  // namespace

void DecodeExperts(Queue& queue, const MoeParams& moe,
                   const ExpertGroups& groups, Bf16* activations) {
  static_assert(sizeof(DecodeShared) <= kMaxSharedBytes);
  DecodeJob job = {JobOf(Half::kUp, moe, groups, activations),
                   JobOf(Half::kDown, moe, groups, activations)};
  const int blocks = queue.gpu().multiprocessors;
  const int bands = CeilDiv(job.down.strips, kStagePanels);
  // A task starts by waiting for its inputs, so longer ones are better once
  // there are plenty.
  job.task_bands = job.down.most_groups * bands > 4 * blocks ? 2 : 1;
  job.down_parts = CeilDiv(bands, job.task_bands);
  queue.Launch(DecodeExpertsKernel,
               {.blocks = dim3(blocks),
                .threads = kThreads,
                .shared_bytes = sizeof(DecodeShared)},
               job);
}

}  // namespace kdtree::cuda
