// What a warp of the decode kernel for experts does with one panel.
#pragma once

#include "kernels/cuda/expert_tasks.cuh"
#include "kernels/cuda/experts.cuh"

namespace kdtree::cuda {

// Tiles of eight visits in a group. A panel of four-bit weights has so many
// columns that one tile's inputs fill the registers.
template <typename Decoder>
inline constexpr int kTilesOf = kGroupsOf<Decoder> < 4 ? 2 : 1;

template <typename Decoder>
using TaskOf = Task<8 * kTilesOf<Decoder>>;

// INT4 alone costs too much to decode for a single use.
template <typename Decoder>
inline constexpr bool kUndecoded = Decoder::kFormat == Format::kInt4;

// A lane's inputs for one panel, ready to multiply.
template <typename Decoder>
struct Inputs {
  uint4 parts[kTilesOf<Decoder>][kGroupsOf<Decoder>];

  __device__ __forceinline__ void Multiply(
      const Decoder::Panel& panel, uint4 zero,
      StripSums (&sums)[kTilesOf<Decoder>]) const {
#pragma unroll
    for (int i = 0; i < kGroupsOf<Decoder>; ++i) {
      if constexpr (kUndecoded<Decoder>) {
        AddUndecoded(panel, i, zero, sums[0]);
      } else {
        const auto load = [](const uint4* codes) { return *codes; };
        const GroupOperands weights =
            Decoder::Decode(Decoder::Fetch(panel, i, load));
#pragma unroll
        for (int tile = 0; tile < kTilesOf<Decoder>; ++tile)
          sums[tile].Add(weights, parts[tile][i]);
      }
    }
  }

  __device__ __forceinline__ void AddUndecoded(const Int4Panel& panel, int i,
                                               uint4 zero,
                                               StripSums& sums) const {
    const uint4 x = parts[0][i];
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

// Copies `x` in one instruction a word. Of a plain copy, the compiler makes
// two.
__device__ __forceinline__ uint4 TimesOne(uint4 x) {
  constexpr uint32_t kOnes = kPairOfPowers<0>;
  return {MultiplyPairs(x.x, kOnes), MultiplyPairs(x.y, kOnes),
          MultiplyPairs(x.z, kOnes), MultiplyPairs(x.w, kOnes)};
}

// Loads a lane's inputs a whole stage before they are needed. Nothing is loaded
// for an empty place, whose sums are never stored, or past the end of a line,
// where the scales are zero and earlier columns stand in.
template <typename Decoder>
class InputReader {
 public:
  __device__ __forceinline__ InputReader(const HalfJob& job, Half half,
                                         int first_column)
      : job_(job), half_(half), first_column_(first_column) {}

  __device__ __forceinline__ void Start(const TaskOf<Decoder>& task) {
#pragma unroll
    for (int tile = 0; tile < kTilesOf<Decoder>; ++tile) {
      const int place = tile * 8 + Lane() / 4;
      const uint32_t line = InputOf(half_, task.visits[place]);
      next_[tile] = line * job_.x_width + first_column_ + Lane() % 4 * 8;
      left_[tile] = place < task.visit_count ? job_.x_width - first_column_ : 0;
    }
  }

  __device__ __forceinline__ void Request(int then_skip) {
#pragma unroll
    for (int tile = 0; tile < kTilesOf<Decoder>; ++tile) {
      const Bf16* const first = Pinned(job_.x + next_[tile]);
#pragma unroll
      for (int i = 0; i < kGroupsOf<Decoder>; ++i)
        LoadAhead(loaded_.parts[tile][i], first + i * kGroupColumns,
                  i * kGroupColumns < left_[tile]);
      next_[tile] += then_skip;
      left_[tile] -= then_skip;
    }
  }

  __device__ __forceinline__ Inputs<Decoder> Take() const {
    Inputs<Decoder> inputs = loaded_;
#pragma unroll
    for (auto& tile : inputs.parts) {
#pragma unroll
      for (uint4& part : tile)
        part = kUndecoded<Decoder> ? Undecoded::Inputs(part) : TimesOne(part);
    }
    return inputs;
  }

 private:
  const HalfJob& job_;
  const Half half_;
  const int first_column_;
  Inputs<Decoder> loaded_ = {};
  uint32_t next_[kTilesOf<Decoder>] = {};
  int left_[kTilesOf<Decoder>] = {};
};

// `visits` are the eight of `sums`, of which `count` exist.
template <Half kHalf>
__device__ __forceinline__ void StoreStrip(const HalfJob& job,
                                           const Visit* visits, int count,
                                           int strip, const StripSums& sums) {
  const int lane = Lane();
  const int feature = strip * kPanelFeatures + lane / 4 * 4;
  Bf16* const first = job.out + (kHalf == Half::kUp ? feature / 2 : feature);
  const auto store = [&](int place, float4 values) {
    const Visit& visit = visits[place];
    Bf16* const out = Pinned(first + int64_t{visit.term} * job.out_width);
    if constexpr (kHalf == Half::kUp) {
      const int pair =
          Pinned(PackPair(visit.weight * Swiglu(values.x, values.y),
                          visit.weight * Swiglu(values.z, values.w)));
      if (place < count) Store(out, pair);
    } else {
      if (place < count) Store(out, PackFour(values));
    }
  };
  store(lane % 4 * 2, {sums.low.x, sums.low.z, sums.high.x, sums.high.z});
  store(lane % 4 * 2 + 1, {sums.low.y, sums.low.w, sums.high.y, sums.high.w});
}

// Stores the sums of one tile of a task's visits.
template <Half kHalf, typename Decoder>
__device__ __forceinline__ void StoreTile(const HalfJob& half,
                                          const TaskOf<Decoder>& task, int tile,
                                          int strip, float2 gains,
                                          const StripSums& sums) {
  const float4 units =
      float4{gains.x, gains.x, gains.y, gains.y} * Decoder::kUnit;
  StoreStrip<kHalf>(half, task.visits + tile * 8, task.visit_count - tile * 8,
                    strip, {sums.low * units, sums.high * units});
}

}  // namespace kdtree::cuda
