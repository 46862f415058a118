#include <type_traits>

#include "kernels/cuda/add_norm.cuh"
#include "kernels/cuda/residual.h"

namespace kdtree::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = kThreads * 8;
constexpr int kMostResident = 16;

Grid BlocksAlongRows(int rows, int width) {
  return {.blocks = dim3(rows, CeilDiv(width, kBlockColumns)),
          .threads = kThreads,
          .most_resident = rows > kSameBitsRows ? kMostResident : 0};
}

__global__ void EmbedKernel(EmbedParams p) {
  AwaitPreviousKernel();
  const int column = blockIdx.y * kBlockColumns + threadIdx.x * 8;
  if (column >= p.table.cols) return;
  const int entry = p.batch.rows[blockIdx.x].token - p.first_token;
  uint4 values = {};
  if (entry >= 0 && entry < p.table.rows) {
    values = Load<uint4>(p.table.data + int64_t{entry} * p.table.cols + column);
  }
  Store(AsBf16(p.out) + int64_t{blockIdx.x} * p.table.cols + column, values);
}

// Bound to one block, or the compiler saves registers by loading the terms one
// at a time.
template <int kAtOnce>
__global__ void __launch_bounds__(kRowThreads, 1)
    AddNormKernel(AddNormParams p) {
  const Place place(p.width);
  const Bf16* terms =
      Pinned(AsBf16(p.terms) + place.Offset(p.term_count * p.width));
  AddAndNormalize(p, place, [&] {
    return SumTerms<kAtOnce>(terms, p.width, p.term_count);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 8)
    SumOwnTermsKernel(AddNormParams p, T* sums) {
  const int column = blockIdx.y * kBlockColumns + threadIdx.x * 8;
  const int64_t row_start = int64_t{blockIdx.x} * p.width;
  const Bf16* terms = AsBf16(p.terms) + row_start * p.term_count + column;
  AwaitPreviousKernel();
  if (column >= p.width) return;
  const Octet sum = p.term_count == kManyTerms
                        ? SumTerms<kManyTerms>(terms, p.width, kManyTerms)
                        : SumTerms<1>(terms, p.width, p.term_count);
  T* to = sums + row_start + column;
  if constexpr (std::is_same_v<T, float>) {
    Store(to, sum.low);
    Store(to + 4, sum.high);
  } else {
    Store(to, sum.Pack());
  }
}

__global__ void __launch_bounds__(kRowThreads, 1)
    AddNormOfSumsKernel(AddNormParams p, const float* sums) {
  const Place place(p.width);
  const float* mine = Pinned(sums + place.Offset(p.width));
  AddAndNormalize(p, place, [&] {
    return Octet{Load<float4>(mine), Load<float4>(mine + 4)};
  });
}

// A prompt's rows take two blocks each, so that a multiprocessor holds several
// and one loads while another stores.
Grid GridOf(const Queue& queue, const AddNormParams& params) {
  if (params.rows <= kSameBitsRows)
    return RowGrid(params.rows, params.width, queue.gpu().multiprocessors);
  Grid grid = RowGrid(params.rows, params.width, 2 * params.rows);
  grid.most_resident = kMostResident;
  return grid;
}

}  // namespace

void Embed(Queue& queue, const EmbedParams& params) {
  queue.Launch(EmbedKernel,
               BlocksAlongRows(params.batch.size, params.table.cols), params);
}

void AddNorm(Queue& queue, const AddNormParams& params) {
  queue.Launch(params.term_count == kManyTerms ? AddNormKernel<kManyTerms>
                                               : AddNormKernel<1>,
               GridOf(queue, params), params);
}

template <typename T>
void SumOwnTerms(Queue& queue, const AddNormParams& params, T* sums) {
  queue.Launch(SumOwnTermsKernel<T>, BlocksAlongRows(params.rows, params.width),
               params, sums);
}
template void SumOwnTerms(Queue&, const AddNormParams&, float*);
template void SumOwnTerms(Queue&, const AddNormParams&, Bf16*);

void AddNormOfSums(Queue& queue, const AddNormParams& params,
                   const float* sums) {
  queue.Launch(AddNormOfSumsKernel, GridOf(queue, params), params, sums);
}

void AddNormOfSums(Queue& queue, const AddNormParams& params,
                   const Bf16* sums) {
  AddNormParams summed = params;
  summed.terms = reinterpret_cast<const Real*>(sums);
  summed.term_count = 1;
  AddNorm(queue, summed);
}

}  // namespace kdtree::cuda
