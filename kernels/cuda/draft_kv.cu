// Eight lanes write the key and the value of one head, layer and row.
#include <algorithm>
#include <cstdint>

#include "kernels/cuda/draft.h"
#include "kernels/cuda/draft_head.cuh"
#include "kernels/cuda/math.cuh"
#include "kernels/fp8.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = 64;
constexpr int kHeadsPerBlock = kThreads / kLanesPerHead;

__host__ __device__ int HeadWidth(const KvPool& cache) {
  return DraftHeadWidth(cache.format, sizeof(Bf16));
}

// Of one row, over all layers.
__host__ __device__ int KvHeads(const KvPool& cache) {
  return cache.layers * cache.width / HeadWidth(cache);
}

// Writes the key or the value. The whole warp calls this.
__device__ void Encode(const HeadPart& values, int part, Fp8Head& head) {
  const float4 fours[] = {UnpackFour({values.low.x, values.low.y}),
                          UnpackFour({values.low.z, values.low.w}),
                          UnpackFour({values.high.x, values.high.y}),
                          UnpackFour({values.high.z, values.high.w})};
  float largest = 0;
#pragma unroll
  for (const float4& four : fours) {
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)),
                                   fmaxf(fabsf(four.z), fabsf(four.w))));
  }
  for (int distance = kLanesPerHead / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  const float scale = Fp8ScaleFor(fminf(largest, Fp8Head::kLargest));
  const auto codes = [&](int i) {
    return PackCodes(fours[i] * __fdividef(1, scale));
  };
  uint8_t* to = head.codes[part] + FirstPair();
  Store(to, uint2{codes(0), codes(1)});
  Store(to + kHeadDim / 2, uint2{codes(2), codes(3)});
  if (FirstPair() == 0) head.scales[part] = scale;
}

__global__ void __launch_bounds__(kThreads)
    StoreDraftKvKernel(StoreDraftKvParams params) {
  AwaitPreviousKernel();
  const Row& row = params.batch.rows[blockIdx.x];
  if (row.is_padding()) return;

  // Spare lanes repeat the last head, so that the warp stays whole. They write
  // the same bytes.
  const KvPool& cache = params.cache;
  const int wanted = blockIdx.y * kHeadsPerBlock + threadIdx.x / kLanesPerHead;
  const int head = std::min(wanted, KvHeads(cache) - 1);
  const int layer = head * HeadWidth(cache) / cache.width;
  const Bf16* from =
      AsBf16(params.kv) +
      (int64_t{blockIdx.x} * KvHeads(cache) + head) * kDraftKvDim;
  Bf16* to = AsBf16(cache.data) + cache.Offset(layer, row.cell) +
             head * HeadWidth(cache) % cache.width;

  const HeadPart value = LoadHead(from + kHeadDim);
  const HeadPart key =
      HeadRotation(params.rotary, row.position)
          .NormalizeAndRotate(
              LoadHead(from),
              LoadHead(params.key_norms.weight + layer * kHeadDim),
              params.key_norms.epsilon);
  if (cache.format == KvFormat::kFp8) {
    Encode(key, 0, *reinterpret_cast<Fp8Head*>(to));
    Encode(value, 1, *reinterpret_cast<Fp8Head*>(to));
  } else {
    StoreHead(to, key);
    StoreHead(to + kHeadDim, value);
  }
}

}  // namespace

void StoreDraftKv(Queue& queue, const StoreDraftKvParams& params) {
  queue.Launch(StoreDraftKvKernel,
               {.blocks = dim3(params.batch.size,
                               CeilDiv(KvHeads(params.cache), kHeadsPerBlock)),
                .threads = kThreads},
               params);
}

}  // namespace kdtree::cuda
