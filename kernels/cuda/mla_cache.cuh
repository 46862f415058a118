// Writes and reads a cell of the latent cache, in either format.
#pragma once

#include <cstdint>

#include "kernels/cuda/math.cuh"
#include "kernels/fp8.h"

namespace kdtree::cuda {

inline constexpr int kLatentPieces = kLatentDim / (4 * kWarpSize);

// A warp calls this. Lane l has the latent's dimensions from 4 * (32 * i + l)
// in piece i, and the rotated key's from 2 * l.
__device__ __forceinline__ void StoreMlaCell(
    const KvPool& pool, int layer, int cell,
    const float4 (&latent)[kLatentPieces], float2 rope) {
  const int lane = Lane();
  if (!pool.share.Holds(cell)) return;
  Bf16* values = AsBf16(pool.data) + pool.Offset(layer, pool.share.Place(cell));
  if (pool.format == KvFormat::kReal) {
#pragma unroll
    for (int i = 0; i < kLatentPieces; ++i)
      Store(values + (i * kWarpSize + lane) * 4, PackFour(latent[i]));
    Store(values + kLatentDim + lane * 2, PackPair(rope.x, rope.y));
    return;
  }

  const auto larger = [](float a, float b) {
    return fmaxf(fabsf(a), fabsf(b));
  };
  float largest = 0;
#pragma unroll
  for (const float4& piece : latent) {
    largest = larger(
        largest, larger(larger(piece.x, piece.y), larger(piece.z, piece.w)));
  }
  const float latent_scale = Fp8ScaleFor(WarpMax(largest));
  const float rope_scale = Fp8ScaleFor(WarpMax(larger(rope.x, rope.y)));
  Fp8Cell& out = *reinterpret_cast<Fp8Cell*>(values);
#pragma unroll
  for (int i = 0; i < kLatentPieces; ++i) {
    Store(out.codes + (i * kWarpSize + lane) * 4,
          PackCodes(latent[i] * __fdividef(1, latent_scale)));
  }
  Store<uint16_t>(
      out.codes + kLatentDim + lane * 2,
      PackCodes(float4{rope.x, rope.y, 0, 0} * __fdividef(1, rope_scale)));
  if (lane == 0)
    Store(&out.latent_scale, float4{latent_scale, rope_scale, 0, 0});
}

// Eight values as BF16, from a `column` that is a multiple of 8.
__device__ __forceinline__ uint4 LoadMlaValues(const KvPool& pool, int layer,
                                               int cell, int column) {
  const Bf16* values = AsBf16(pool.data) + pool.Offset(layer, cell);
  if (pool.format == KvFormat::kReal) return Load<uint4>(values + column);

  const Fp8Cell& in = *reinterpret_cast<const Fp8Cell*>(values);
  const float scale = column < kLatentDim ? in.latent_scale : in.rope_scale;
  const auto decode = [&](uint32_t codes) {
    // In the place of a float's sign, exponent and fraction, a code is worth
    // 2^-120 of its value.
    const auto value = [&](int i) {
      const int code = static_cast<int8_t>(codes >> 8 * i);
      return __int_as_float(code << 20 & 0x87F00000) * 0x1p120F;
    };
    return PackFour(float4{value(0), value(1), value(2), value(3)} * scale);
  };
  const auto codes = Load<uint2>(in.codes + column);
  const uint2 first = decode(codes.x);
  const uint2 second = decode(codes.y);
  return {first.x, first.y, second.x, second.y};
}

}  // namespace kdtree::cuda
