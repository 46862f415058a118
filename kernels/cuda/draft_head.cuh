// The norm and the rotation of the drafter's queries and keys. Eight adjacent
// lanes share a head, and each holds both halves of eight of its pairs.
#pragma once

#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/ops.h"

namespace kdtree::cuda {

inline constexpr int kLanesPerHead = 8;
inline constexpr int kPairsPerLane = kHeadDim / 2 / kLanesPerHead;
inline constexpr int kDraftKvDim = 2 * kHeadDim;  // A key and its value.

__device__ __forceinline__ int FirstPair() {
  return threadIdx.x % kLanesPerHead * kPairsPerLane;
}

// One lane's part of a head.
struct HeadPart {
  uint4 low;
  uint4 high;
};

__device__ __forceinline__ HeadPart LoadHead(const Bf16* head) {
  return {Load<uint4>(head + FirstPair()),
          Load<uint4>(head + FirstPair() + kHeadDim / 2)};
}

__device__ __forceinline__ void StoreHead(Bf16* head, const HeadPart& part) {
  Store(head + FirstPair(), part.low);
  Store(head + FirstPair() + kHeadDim / 2, part.high);
}

// The rotation of one position, for any number of heads.
class HeadRotation {
 public:
  __device__ HeadRotation(const Rotary& rotary, int position) {
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      turns_[i] = Rotate({1, 0}, position, rotary.turns[FirstPair() + i],
                         rotary.amplitude);
    }
  }

  // The whole warp calls this.
  __device__ HeadPart NormalizeAndRotate(const HeadPart& head,
                                         const HeadPart& weight,
                                         float epsilon) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const float2 pair = Pair(head, i);
      squares += pair.x * pair.x + pair.y * pair.y;
    }
    for (int distance = kLanesPerHead / 2; distance > 0; distance /= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    const float scale = InverseRms(squares, kHeadDim, epsilon);

    float low[kPairsPerLane];
    float high[kPairsPerLane];
#pragma unroll
    for (int i = 0; i < kPairsPerLane; ++i) {
      const float x = Pair(head, i).x * scale * Pair(weight, i).x;
      const float y = Pair(head, i).y * scale * Pair(weight, i).y;
      low[i] = x * turns_[i].x - y * turns_[i].y;
      high[i] = x * turns_[i].y + y * turns_[i].x;
    }
    return {Pack(low), Pack(high)};
  }

 private:
  __device__ static float Element(uint4 eight, int i) {
    const float2 both = UnpackPair(WordOf(eight, i / 2));
    return i % 2 == 0 ? both.x : both.y;
  }

  __device__ static float2 Pair(const HeadPart& part, int i) {
    return {Element(part.low, i), Element(part.high, i)};
  }

  __device__ static uint4 Pack(const float (&v)[kPairsPerLane]) {
    return {PackPair(v[0], v[1]), PackPair(v[2], v[3]), PackPair(v[4], v[5]),
            PackPair(v[6], v[7])};
  }

  float2 turns_[kPairsPerLane];  // The cosine and the sine.
};

}  // namespace kdtree::cuda
