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

#include "kernels/cuda/expert_tasks.cuh"
#include "kernels/cuda/experts.cuh"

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
  Task tasks[kTaskSlots];
  // Undecoded::Offset. As a constant, each use would copy it to new registers.
  uint4 zero;
  Barrier filled[kStages];
  Barrier drained[kStages];
  GroupList groups;
};

__device__ __forceinline__ int Lane() { return threadIdx.x % kWarpSize; }

// Announces a half's `index`-th task, and fetches its panels, which lie in the
// order in which they are used.
template <typename Decoder>
__device__ __forceinline__ void FetchTask(const DecodeHalf& half, int index,
                                          DecodeShared<Decoder>& shared,
                                          Task& task,
                                          RingPlace<kStages>& place) {
  const int group_index = half.parts.GroupOf(index);
  const Group group = shared.groups[group_index];
  const int part = index - group_index * half.parts.count();
  const int strip = half.banded ? part * kStagePanels : part;
  task.visit_count =
      min(kDecodeGroupSize, group.last_visit + 1 - group.first_visit);
  task.expert = group.expert;
  task.group = group_index;
  task.first_strip = strip;
  task.announced.ArriveExpecting(sizeof(task.visits));
  task.announced.Copy(task.visits,
                      half.groups.VisitsOf(group.expert) + group.first_visit,
                      sizeof(task.visits), CachePolicy(/*read_once=*/false));

  const auto* from = half.PanelsOf<Decoder>(group.expert) + strip * half.depth;
  const uint64_t policy =
      CachePolicy(/*read_once=*/group.last_visit < kDecodeGroupSize);
#pragma unroll 1
  for (int i = 0; i < half.stages; ++i, place.Advance()) {
    const int panels =
        min(kStagePanels,
            half.banded ? half.strips - strip : half.depth - i * kStagePanels);
    shared.drained[place.index].Await(place.parity);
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

// Loads a lane's inputs a whole stage before they are needed. Nothing is loaded
// for an empty place, whose sums are never stored, or past the end of a line,
// where the scales are zero and earlier columns stand in.
template <typename Decoder>
class InputReader {
 public:
  __device__ __forceinline__ InputReader(const HalfJob& job, Half half,
                                         int first_column)
      : job_(job), half_(half), first_column_(first_column) {}

  __device__ __forceinline__ void Start(const Task& task) {
    const Visit& visit = task.visits[Lane() / 4];
    next_ = (half_ == Half::kUp ? visit.row : visit.term) * job_.x_width +
            first_column_ + Lane() % 4 * 8;
    left_ = Lane() / 4 < task.visit_count ? job_.x_width - first_column_ : 0;
  }

  __device__ __forceinline__ void Request(int then_skip) {
    const Bf16* const first = Pinned(job_.x + next_);
#pragma unroll
    for (int i = 0; i < kGroupsOf<Decoder>; ++i)
      LoadAhead(parts_[i], first + i * kGroupColumns,
                i * kGroupColumns < left_);
    next_ += then_skip;
    left_ -= then_skip;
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
  const HalfJob& job_;
  const Half half_;
  const int first_column_;
  int next_ = 0;
  int left_ = 0;
};

template <typename Decoder>
__device__ __forceinline__ StripSums InTrueUnits(const StripSums& sums,
                                                 float2 gains) {
  const auto [even, odd] = gains;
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
      Task& task = shared.tasks[slot.index];
      (is_down ? task.cleared : task.announced).Await(slot.parity);
      if (task.number >= end) return false;
      reader.Start(task);
      return true;
    };

    bool more = start_task();
    reader.Request(stride);
#pragma unroll 1
    while (more) {
      Task& task = shared.tasks[slot.index];
      const float2 gains = half.GainsOf<Decoder>(task.expert);
      StripSums sums;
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
          SumsIn(panel)[0] = sums.low;
          SumsIn(panel)[kWarpSize] = sums.high;
          task.summed.Arrive(1);
        }
        place.Advance();
      } while (left > 0);
      if (const int strip = task.first_strip + warp;
          banded && strip < half.strips) {
        StoreStrip<Half::kDown>(job.halves[1], task.visits, task.visit_count,
                                strip, InTrueUnits<Decoder>(sums, gains));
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
  Task& task = shared.tasks[slot.index];
  const float2 gains = half.GainsOf<Decoder>(task.expert);
  task.summed.Await(slot.parity);
  StripSums total;
#pragma unroll 7
  for (auto& panel : shared.stages[stage]) {
    total = {total.low + SumsIn(panel)[0],
             total.high + SumsIn(panel)[kWarpSize]};
  }
  FenceBeforeBulkCopy();
  shared.drained[stage].Arrive(kStagePanels);
  StoreStrip<kHalf>(half, task.visits, task.visit_count, task.first_strip,
                    InTrueUnits<Decoder>(total, gains));
  __syncwarp();
}

template <typename Decoder>
__device__ __forceinline__ void Finish(const DecodeJob& job,
                                       DecodeShared<Decoder>& shared,
                                       TaskEnds ends) {
  const auto& [up, down] = job.halves;
  // Returns the task's number.
  const auto clear = [&](RingPlace<kTaskSlots> slot) {
    Task& task = shared.tasks[slot.index];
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
    Task& task = shared.tasks[threadIdx.x];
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
