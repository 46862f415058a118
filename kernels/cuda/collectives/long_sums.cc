#include "kernels/cuda/collectives/long_sums.h"

#include <utility>

#include "kernels/cuda/real.h"
#include "kernels/cuda/residual.h"

namespace kdtree::cuda {

LongSums::LongSums(Queue& queue, Link link)
    : queue_(queue), link_(std::move(link)), beside_(queue) {}

void LongSums::AllReduceAddNorm(const AddNormParams& params) {
  const size_t count = static_cast<size_t>(params.rows) * params.width;
  Bf16* sums = AsBf16(params.out);
  const Bf16* mine = params.term_count == 1 ? AsBf16(params.terms) : sums;
  if (params.term_count > 1) SumOwnTerms(queue_, params, sums);
  if (!params.may_lag) {
    link_(queue_, mine, sums, count);
    return AddNormOfSums(queue_, params, sums);
  }
  beside_.Fork();
  CatchUp();
  link_(beside_.queue(), mine, sums, count);
  lagging_ = params;
}

void LongSums::CatchUp() {
  const auto params = std::exchange(lagging_, std::nullopt);
  if (!params) return;
  beside_.Join();
  AddNormOfSums(queue_, *params, AsBf16(params->out));
}

}  // namespace kdtree::cuda
