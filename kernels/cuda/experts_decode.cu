// The routed experts for decoding: at the speed of memory.
//
// One launch does both halves, so that the stream of weights never pauses. The
// blocks share out the tasks of expert_tasks.cuh, and within a block the warps
// have three roles:
//   - one fetches each task's panels, a stage at a time, into a ring;
//   - kStagePanels multiply, each one panel of every stage;
//   - one adds up their results, and holds down back until all the activations
//     of its group, from any block, exist.
// So all blocks must be resident at once.

#include "kernels/cuda/expert_warp.cuh"

namespace kdtree::cuda {
namespace {

constexpr int kFetcher = kStagePanels;
constexpr int kFinisher = kStagePanels + 1;
constexpr int kThreads = (kStagePanels + 2) * kWarpSize;
constexpr int kStages = 3;
constexpr int kTaskSlots = 8;  // More than the fetcher can be ahead.
static_assert(kThreads == kMaxExperts, "for GroupList");

// A task is one strip, whose panels are dealt over the warps; or, if `banded`,
// a strip for each warp.
struct DecodeHalf : HalfJob {
  bool banded = false;
  int stages = 0;  // Of a task.
  Parts parts;
};

struct DecodeJob {
  DecodeHalf halves[2];  // Up and down.
};

// Where each half's tasks end.
struct TaskEnds {
  int up;
  int down;
};

template <typename Decoder>
struct DecodeShared {
  Decoder::Panel stages[kStages][kStagePanels];
  TaskOf<Decoder> tasks[kTaskSlots];
  // Undecoded::Offset. As a constant, each use would copy it to new registers.
  uint4 zero;
  Barrier filled[kStages];
  Barrier drained[kStages];
  GroupList<TaskOf<Decoder>::kVisits> groups;
};

// Announces a half's `index`-th task, and fetches its panels, which lie in the
// order in which they are used.
template <typename Decoder>
__device__ __forceinline__ void FetchTask(const DecodeHalf& half, int index,
                                          DecodeShared<Decoder>& shared,
                                          TaskOf<Decoder>& task,
                                          RingPlace<kStages>& place) {
  const int group_index = half.parts.GroupOf(index);
  const Group group = shared.groups[group_index];
  const int part = index - group_index * half.parts.count();
  const int strip = half.banded ? part * kStagePanels : part;
  task.visit_count =
      min(task.kVisits, group.last_visit + 1 - group.first_visit);
  task.expert = group.expert;
  task.group = group_index;
  task.first_strip = strip;
  task.announced.ArriveExpecting(sizeof(task.visits));
  task.announced.Copy(task.visits,
                      half.groups.VisitsOf(group.expert) + group.first_visit,
                      sizeof(task.visits), CachePolicy(/*read_once=*/false));

  const auto* from = half.PanelsOf<Decoder>(group.expert) + strip * half.depth;
  const uint64_t policy =
      CachePolicy(/*read_once=*/group.last_visit < task.kVisits);
#pragma unroll 1
  for (int i = 0; i < half.stages; ++i, place.Advance()) {
    const int panels =
        min(kStagePanels,
            half.banded ? half.strips - strip : half.depth - i * kStagePanels);
    shared.drained[place.index].Await(place.parity);
    FenceBeforeBulkCopy();
    Barrier& filled = shared.filled[place.index];
    filled.ArriveExpecting(panels * sizeof(*from));
    filled.Copy(shared.stages[place.index], from, panels * sizeof(*from),
                policy);
    from += panels;
  }
}

// A block's first two tasks are its own. It draws tickets for the rest, since
// memory serves some multiprocessors faster than others.
template <typename Decoder>
__device__ __forceinline__ void Fetch(const DecodeJob& job,
                                      DecodeShared<Decoder>& shared,
                                      TaskEnds ends) {
  RouteCounters& counters = *job.halves[0].groups.counters;
  if (ElectLane()) {
    // The first round finds the ring drained.
    RingPlace<kStages> place = {.parity = 1};
    RingPlace<kTaskSlots> slot;
    int number = blockIdx.x;
#pragma unroll 1
    for (; number < ends.down; slot.Advance()) {
      const int ticket = number < gridDim.x ? number - gridDim.x
                                            : atomicAdd(&counters.tickets, 1);
      const bool is_down = number >= ends.up;
      shared.tasks[slot.index].number = number;
      FetchTask(job.halves[is_down], is_down ? number - ends.up : number,
                shared, shared.tasks[slot.index], place);
      number = 2 * gridDim.x + ticket;
    }
    shared.tasks[slot.index].number = number;
    shared.tasks[slot.index].announced.Arrive(1);
  }
  __syncwarp();
  // Any sooner, and the next kernels' weights would queue before these.
  StartNextKernel();
  ResetIfLast(counters);
}

// A warp leaves its sums of a strip where its last panel was.
template <typename Panel>
__device__ __forceinline__ float4* SumsIn(Panel& panel, int tile) {
  return reinterpret_cast<float4*>(&panel) + tile * 2 * kWarpSize + Lane();
}

// Both halves run the same instructions, so that down need not fetch its own.
template <typename Decoder>
__device__ __forceinline__ void Multiply(const DecodeJob& job,
                                         DecodeShared<Decoder>& shared,
                                         TaskEnds ends, int warp) {
  constexpr int kPanelColumns = PanelColumns(Decoder::kFormat);
  const uint4 zero = shared.zero;
  RingPlace<kStages> place;
  RingPlace<kTaskSlots> slot;
#pragma unroll 1
  for (int is_down = 0; is_down < 2; ++is_down) {
    const DecodeHalf& half = job.halves[is_down];
    const bool banded = half.banded;
    const int end = is_down ? ends.down : ends.up;
    const int first_column = banded ? 0 : warp * kPanelColumns;
    const int stride = (banded ? 1 : kStagePanels) * kPanelColumns;
    InputReader<Decoder> reader(half, is_down ? Half::kDown : Half::kUp,
                                first_column);
    const auto start_task = [&] {
      TaskOf<Decoder>& task = shared.tasks[slot.index];
      (is_down ? task.cleared : task.announced).Await(slot.parity);
      if (task.number >= end) return false;
      reader.Start(task);
      return true;
    };

    bool more = start_task();
    reader.Request(stride);
#pragma unroll 1
    while (more) {
      TaskOf<Decoder>& task = shared.tasks[slot.index];
      const float2 gains = half.GainsOf<Decoder>(task.expert);
      StripSums sums[kTilesOf<Decoder>];
      int left = half.x_width;
#pragma unroll 1
      do {
        auto& panel = shared.stages[place.index][warp];
        const auto x = reader.Take();
        const bool exists = first_column < left;
        left -= stride;
        if (left <= 0) {
          slot.Advance();
          more = start_task();
        }
        reader.Request(stride);
        shared.filled[place.index].Await(place.parity);
        if (exists) x.Multiply(panel, zero, sums);
        if (left > 0 || banded) {
          shared.drained[place.index].Arrive(1);
        } else {
          __syncwarp();

#pragma unroll
          for (int tile = 0; tile < kTilesOf<Decoder>; ++tile) {
            SumsIn(panel, tile)[0] = sums[tile].low;
            SumsIn(panel, tile)[kWarpSize] = sums[tile].high;
          }
          task.summed.Arrive(1);
        }
        place.Advance();
      } while (left > 0);
      if (const int strip = task.first_strip + warp;
          banded && strip < half.strips) {
#pragma unroll
        for (int tile = 0; tile < kTilesOf<Decoder>; ++tile)
          StoreTile<Half::kDown, Decoder>(job.halves[1], task, tile, strip,
                                          gains, sums[tile]);
      }
    }
  }
}

// Adds up and stores a task, whose sums the warps leave in `stage`.
template <Half kHalf, typename Decoder>
__device__ __forceinline__ void FinishStrip(const HalfJob& half,
                                            DecodeShared<Decoder>& shared,
                                            RingPlace<kTaskSlots> slot,
                                            int stage) {
  TaskOf<Decoder>& task = shared.tasks[slot.index];
  const float2 gains = half.GainsOf<Decoder>(task.expert);
  task.summed.Await(slot.parity);
  const int last_tile = kTilesOf<Decoder> > 1 ? (task.visit_count - 1) / 8 : 0;
#pragma unroll 1
  for (int tile = 0; tile <= last_tile; ++tile) {
    StripSums total;
#pragma unroll 7
    for (auto& panel : shared.stages[stage]) {
      total = {total.low + SumsIn(panel, tile)[0],
               total.high + SumsIn(panel, tile)[kWarpSize]};
    }
    if (tile == last_tile) shared.drained[stage].Arrive(kStagePanels);
    StoreTile<kHalf, Decoder>(half, task, tile, task.first_strip, gains, total);
  }
  __syncwarp();
}

template <typename Decoder>
__device__ __forceinline__ void Finish(const DecodeJob& job,
                                       DecodeShared<Decoder>& shared,
                                       TaskEnds ends) {
  const auto& [up, down] = job.halves;
  // Returns the task's number.
  const auto clear = [&](RingPlace<kTaskSlots> slot) {
    TaskOf<Decoder>& task = shared.tasks[slot.index];
    task.announced.Await(slot.parity);
    const int number = task.number;
    if (Lane() == 0) {
      if (number >= ends.up && number < ends.down)
        AwaitSignals(up.groups.finished_strips + task.group, up.strips);
      task.cleared.Arrive(1);
    }
    __syncwarp();
    return number;
  };
  RingPlace<kTaskSlots> slot;
  int last_stage = -1;
  int number = 0;
#pragma unroll 1
  for (; (number = clear(slot)) < ends.up; slot.Advance()) {
    int32_t* const finished =
        up.groups.finished_strips + shared.tasks[slot.index].group;
    last_stage += up.stages;
    FinishStrip<Half::kUp>(up, shared, slot, last_stage % kStages);
    if (Lane() == 0) Signal(finished);
  }
#pragma unroll 1
  while (number < ends.down) {
    const RingPlace<kTaskSlots> current = slot;
    // The warps want a task's inputs before they end the one before.
    slot.Advance();
    number = clear(slot);
    if (IsBanded(Decoder::kFormat, down.depth)) continue;
    last_stage += down.stages;
    FinishStrip<Half::kDown>(down, shared, current, last_stage % kStages);
  }
}

// Few enough registers that the all-reduce and the next product can start
// beside it, and too many for a second block of its own.
template <typename Decoder>
__global__ void __maxnreg__(80)
    DecodeExpertsKernel(const __grid_constant__ DecodeJob job) {
  auto& shared = *PinnedSharedMemory<DecodeShared<Decoder>>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].Init(1);
    shared.drained[threadIdx.x].Init(kStagePanels * kWarpSize);
  }
  if (threadIdx.x < kTaskSlots) {
    TaskOf<Decoder>& task = shared.tasks[threadIdx.x];
    task.announced.Init(1);
    task.cleared.Init(1);
    task.summed.Init(kStagePanels * kWarpSize);
  }
  if (threadIdx.x == 0) shared.zero = Undecoded::Offset();
  const auto& [up, down] = job.halves;
  const int warp = WarpIndex();
  const int32_t* visits = Pinned(up.groups.counters->visits + threadIdx.x);
  AwaitEarlierKernels();

  // After this the barriers exist, and the fetcher may reset the counters.
  const int groups = shared.groups.Fill(*visits);
  const TaskEnds ends = {groups * up.parts.count(),
                         groups * (up.parts.count() + down.parts.count())};
  if (warp == kFetcher) return Fetch(job, shared, ends);
  if (warp == kFinisher) return Finish(job, shared, ends);
  Multiply(job, shared, ends, warp);
}

DecodeHalf Cut(const HalfJob& job, bool banded) {
  return {job, banded, banded ? job.depth : CeilDiv(job.depth, kStagePanels),
          Parts(banded ? CeilDiv(job.strips, kStagePanels) : job.strips)};
}

}  // namespace

void DecodeExperts(Queue& queue, const MoeParams& moe,
                   const ExpertGroups& groups, Bf16* activations) {
  const Format format = moe.weights.routed.format;
  const HalfJob down = JobOf(Half::kDown, moe, groups, activations);
  const DecodeJob job = {
      {Cut(JobOf(Half::kUp, moe, groups, activations), /*banded=*/false),
       Cut(down, IsBanded(format, down.depth))}};
  WithDecoder(format, [&]<typename Decoder>(Decoder) {
    static_assert(sizeof(DecodeShared<Decoder>) <= kMaxSharedBytes);
    queue.Launch(DecodeExpertsKernel<Decoder>,
                 {.blocks = dim3(queue.gpu().multiprocessors),
                  .threads = kThreads,
                  .shared_bytes = sizeof(DecodeShared<Decoder>)},
                 job);
  });
}

}  // namespace kdtree::cuda
