// The routed experts for decoding: at the speed of memory.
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
// down is some bands, each with a strip for every warp; or if down has no
// bands, it is like one of up.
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
  float2 gains;
};

template <typename Decoder>
struct DecodeShared {
  Decoder::Panel stages[kStages][kStagePanels];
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

template <typename Decoder>
__device__ __forceinline__ const Task& AwaitTask(DecodeShared<Decoder>& shared,
                                                 int n) {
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

__device__ __forceinline__ int StagesOfStrip(const HalfJob& half) {
  return CeilDiv(half.depth, kStagePanels);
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
template <typename Decoder>
__device__ __forceinline__ void Fetch(const DecodeJob& job,
                                      DecodeShared<Decoder>& shared,
                                      TaskEnds ends, int likely_group,
                                      GroupHead head) {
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
    const float2 gains = half.GainsOf<Decoder>(head.expert);
    const bool banded = !is_up && IsBanded(Decoder::kFormat, job.down.depth);

    for (int n = first; n < first + kWarpSize && TaskNumber(n) < ends.down;
         ++n) {
      if (Lane() == n - first) {
        Task& task = shared.tasks[n & (kTaskSlots - 1)];
        Barrier& announced = Nth(shared.announced, n);
        task.visit_count =
            min(kDecodeGroupSize, expert_visits - head.first_visit);
        task.group = group;
        task.part = part;
        if (kHasGains<Decoder>) task.gains = gains;
        announced.ArriveExpecting(sizeof(task.visits));
        announced.Copy(task.visits, groups.VisitsOf(head), sizeof(task.visits),
                       CachePolicy(/*read_once=*/false));

        // A task's panels lie in the order in which they are used.
        const int strip = banded ? part * job.task_bands * kStagePanels : part;
        const auto* from =
            half.PanelsOf<Decoder>(head.expert) + strip * half.depth;
        const int strips =
            min(job.task_bands * kStagePanels, half.strips - strip);
        const int repeats = banded ? half.depth : 1;
#pragma unroll 1
        for (int left = banded ? strips : half.depth; left > 0;
             left -= kStagePanels) {
          const int panels = min(left, kStagePanels);
#pragma unroll 1
          for (int i = 0; i < repeats; ++i, from += panels, place.Advance()) {
            shared.drained[place.stage].Await(place.parity);
            Barrier& filled = shared.filled[place.stage];
            filled.ArriveExpecting(panels * sizeof(*from));
            filled.Copy(shared.stages[place.stage], from,
                        panels * sizeof(*from),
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

// INT4 alone costs too much to decode for a single use.
template <typename Decoder>
constexpr bool kUndecoded = Decoder::kFormat == Format::kInt4;

// A lane's inputs for one panel, ready to multiply.
template <typename Decoder>
struct Inputs {
  uint4 parts[kGroupsOf<Decoder>];

  __device__ __forceinline__ void Multiply(const Decoder::Panel& panel,
                                           uint4 zero, StripSums& sums) const {
#pragma unroll
    for (int i = 0; i < kGroupsOf<Decoder>; ++i) {
      if constexpr (kUndecoded<Decoder>) {
        AddUndecoded(panel, i, zero, sums);
      } else {
        const auto load = [](const uint4* codes) { return *codes; };
        sums.Add(Decoder::Decode(Decoder::Fetch(panel, i, load)), parts[i]);
      }
    }
  }

  __device__ __forceinline__ void AddUndecoded(const Int4Panel& panel, int i,
                                               uint4 zero,
                                               StripSums& sums) const {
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
};

// Loads a lane's inputs a whole stage before they are needed. The sums of an
// empty place are never stored, so it loads nothing.
template <typename Decoder>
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
    for (int i = 0; i < kGroupsOf<Decoder>; ++i) {
      const bool exists =
          kHalf == Half::kUp || i * kGroupColumns < width_ - column;
      LoadAhead(parts_[i], exists ? first + i * kGroupColumns : first,
                column < width_);
    }
  }

  __device__ __forceinline__ Inputs<Decoder> Take() const {
    Inputs<Decoder> inputs;
#pragma unroll
    for (int i = 0; i < kGroupsOf<Decoder>; ++i)
      inputs.parts[i] =
          kUndecoded<Decoder> ? Undecoded::Inputs(parts_[i]) : parts_[i];
    return inputs;
  }

 private:
  uint4 parts_[kGroupsOf<Decoder>] = {};
  const Bf16* line_;
  int width_;
};

template <typename Decoder>
__device__ __forceinline__ StripSums InTrueUnits(const StripSums& sums,
                                                 const Task& task) {
  const auto [even, odd] = kHasGains<Decoder> ? task.gains : float2{1, 1};
  const float4 units =
      float4{even, even, odd, odd} *
      (kUndecoded<Decoder> ? Undecoded::kUnit : Decoder::kUnit);
  return {sums.low * units, sums.high * units};
}

// A warp leaves its sums of a strip where its last panel was.
template <typename Panel>
__device__ __forceinline__ float4* SumsIn(Panel& panel) {
  return reinterpret_cast<float4*>(&panel) + Lane();
}

// Barriers count lanes. One speaks for a warp that has only read.
__device__ __forceinline__ void ArriveAsWarp(Barrier& barrier) {
  __syncwarp();
  if (Lane() == 0) barrier.Arrive(kWarpSize);
}

// Waits until the inputs of task n exist. The block had `ups` tasks of up.
template <Half kHalf, typename Decoder>
__device__ __forceinline__ void AimAtTask(InputReader<Decoder>& reader,
                                          const HalfJob& half,
                                          DecodeShared<Decoder>& shared, int n,
                                          int ups) {
  const Task& task = AwaitTask(shared, n);
  if (kHalf == Half::kDown) AwaitNth(shared.cleared, n - ups);
  reader.template Aim<kHalf>(half, task);
}

// In both halves, a task's last stage already loads the next task's inputs.
// Takes the block's tasks from `first` on, and returns where they ended.
template <Half kHalf, typename Decoder>
__device__ __forceinline__ int MultiplyStrips(const HalfJob& half,
                                              DecodeShared<Decoder>& shared,
                                              int first, int end, int warp,
                                              RingPlace& place) {
  constexpr int kPanelColumns = PanelColumns(Decoder::kFormat);
  constexpr int kStageColumns = kStagePanels * kPanelColumns;
  if (TaskNumber(first) >= end) return first;
  const uint4 zero = shared.zero;
  const int first_column = warp * kPanelColumns;
  InputReader<Decoder> reader;
  AimAtTask<kHalf>(reader, half, shared, first, first);
  reader.template Request<kHalf>(first_column);
  int n = first;
  for (; TaskNumber(n) < end; ++n) {
    StripSums sums;
    int column = first_column;
#pragma unroll 1
    for (int left = half.x_width; left > 0; place.Advance()) {
      auto& panel = shared.stages[place.stage][warp];
      const auto x = reader.Take();
      const bool exists = first_column < left;
      left -= kStageColumns;
      column += kStageColumns;
      if (left <= 0 && TaskNumber(n + 1) < end) {
        AimAtTask<kHalf>(reader, half, shared, n + 1, first);
        column = first_column;
      }
      reader.template Request<kHalf>(column);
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

template <typename Decoder>
__device__ __forceinline__ void MultiplyBands(const DecodeJob& job,
                                              DecodeShared<Decoder>& shared,
                                              int end, int warp,
                                              RingPlace place, int ups) {
  const HalfJob& down = job.down;
  if (TaskNumber(ups) >= end) return;
  const uint4 zero = shared.zero;
  InputReader<Decoder> reader;
  AimAtTask<Half::kDown>(reader, down, shared, ups, ups);
  reader.template Request<Half::kDown>(0);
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
        const auto x = reader.Take();
        column += kGroupsOf<Decoder> * kGroupColumns;
        if (column >= down.x_width) {
          column = 0;
          if (moves_on)
            AimAtTask<Half::kDown>(reader, down, shared, n + 1, ups);
        }
        reader.template Request<Half::kDown>(column);
        shared.filled[place.stage].Await(place.parity);
        if (exists) x.Multiply(shared.stages[place.stage][warp], zero, sums);
        ArriveAsWarp(shared.drained[place.stage]);
        place.Advance();
      } while (column > 0);
      if (exists)
        StoreStrip<Half::kDown>(down, task.visits, task.visit_count,
                                band + warp, InTrueUnits<Decoder>(sums, task));
    }
  }
}

// Adds up and stores task n, whose sums the warps leave in `stage`.
template <Half kHalf, typename Decoder>
__device__ __forceinline__ void FinishStrip(const HalfJob& half,
                                            DecodeShared<Decoder>& shared,
                                            int n, int stage) {
  const Task& task = AwaitTask(shared, n);
  AwaitNth(shared.summed, n);
  StripSums total;
#pragma unroll
  for (auto& panel : shared.stages[stage]) {
    total = {total.low + SumsIn(panel)[0],
             total.high + SumsIn(panel)[kWarpSize]};
  }
  FenceBeforeBulkCopy();
  shared.drained[stage].Arrive(kStagePanels);
  StoreStrip<kHalf>(half, task.visits, task.visit_count, task.part,
                    InTrueUnits<Decoder>(total, task));
  __syncwarp();
}

template <typename Decoder>
__device__ __forceinline__ void Finish(const DecodeJob& job,
                                       DecodeShared<Decoder>& shared,
                                       TaskEnds ends) {
  GroupHead* const heads = job.up.groups.heads;
  int n = 0;
  int last_stage = -1;
  for (; TaskNumber(n) < ends.up; ++n) {
    int32_t* const finished =
        &heads[AwaitTask(shared, n).group].finished_strips;
    last_stage += StagesOfStrip(job.up);
    FinishStrip<Half::kUp>(job.up, shared, n, last_stage % kStages);
    if (Lane() == 0) Signal(finished);
  }
  // The warps want a task's inputs before they end the one before.
  const int ups = n;
  const auto clear = [&](int task) {
    if (Lane() == 0 && TaskNumber(task) < ends.down) {
      AwaitSignals(&heads[AwaitTask(shared, task).group].finished_strips,
                   job.up.strips);
      Nth(shared.cleared, task - ups).Arrive(1);
    }
    __syncwarp();
  };
  for (clear(n); TaskNumber(n) < ends.down; ++n) {
    clear(n + 1);
    if (IsBanded(Decoder::kFormat, job.down.depth)) continue;
    last_stage += StagesOfStrip(job.down);
    FinishStrip<Half::kDown>(job.down, shared, n, last_stage % kStages);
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
  const int ups =
      MultiplyStrips<Half::kUp>(job.up, shared, 0, ends.up, warp, place);
  if constexpr (!IsBanded(Decoder::kFormat, kStagePanels)) {
    if (!IsBanded(Decoder::kFormat, job.down.depth)) {
      MultiplyStrips<Half::kDown>(job.down, shared, ups, ends.down, warp,
                                  place);
      return;
    }
  }
  MultiplyBands(job, shared, ends.down, warp, place, ups);
}

}  // namespace

void DecodeExperts(Queue& queue, const MoeParams& moe,
                   const ExpertGroups& groups, Bf16* activations) {
  DecodeJob job = {JobOf(Half::kUp, moe, groups, activations),
                   JobOf(Half::kDown, moe, groups, activations)};
  const int blocks = queue.gpu().multiprocessors;
  const int bands = CeilDiv(job.down.strips, kStagePanels);
  // A task starts by waiting for its inputs, so longer ones are better once
  // there are plenty.
  job.task_bands = job.down.most_groups * bands > 4 * blocks ? 2 : 1;
  job.down_parts = IsBanded(moe.weights.routed.format, job.down.depth)
                       ? CeilDiv(bands, job.task_bands)
                       : job.down.strips;
  WithDecoder(moe.weights.routed.format, [&]<typename Decoder>(Decoder) {
    static_assert(sizeof(DecodeShared<Decoder>) <= kMaxSharedBytes);
    queue.Launch(DecodeExpertsKernel<Decoder>,
                 {.blocks = dim3(blocks),
                  .threads = kThreads,
                  .shared_bytes = sizeof(DecodeShared<Decoder>)},
                 job);
  });
}

}  // namespace kdtree::cuda
