#include "kernels/cuda/collectives/long_sums.h"

#include <utility>

#include "kernels/cuda/real.h"
#include "kernels/cuda/residual.h"

namespace kdtree::cuda {
namespace {

// Its blocks take the first room that the rank's own kernels leave.
Queue UrgentQueue(Queue& queue) {
  queue.MakeCurrent();
  int least = 0;
  int greatest = 0;
  cudaStream_t stream = nullptr;
  queue.Note(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  queue.Note(
      cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest));
  Gpu gpu = queue.gpu();
  gpu.overlap = false;
  return {stream, gpu};
}

}  // namespace

LongSums::LongSums(Queue& queue, Link link)
    : queue_(queue), link_(std::move(link)), beside_(UrgentQueue(queue)) {
  for (cudaEvent_t* event : {&ready_, &summed_})
    queue_.Note(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
}

LongSums::~LongSums() {
  for (cudaEvent_t event : {ready_, summed_}) cudaEventDestroy(event);
  cudaStreamDestroy(beside_.stream());
}

void LongSums::AllReduceAddNorm(const AddNormParams& params) {
  const size_t count = static_cast<size_t>(params.rows) * params.width;
  Bf16* sums = AsBf16(params.out);
  const Bf16* mine = params.term_count == 1 ? AsBf16(params.terms) : sums;
  if (params.term_count > 1) SumOwnTerms(queue_, params, sums);
  if (!params.may_lag) {
    link_(queue_, mine, sums, count);
    return AddNormOfSums(queue_, params, sums);
  }
  queue_.Note(cudaEventRecord(ready_, queue_.stream()));
  queue_.Note(cudaStreamWaitEvent(beside_.stream(), ready_));
  CatchUp();
  link_(beside_, mine, sums, count);
  queue_.Note(beside_.error());
  queue_.Note(cudaEventRecord(summed_, beside_.stream()));
  lagging_ = params;
}

void LongSums::CatchUp() {
  const auto params = std::exchange(lagging_, std::nullopt);
  if (!params) return;
  queue_.Note(cudaStreamWaitEvent(queue_.stream(), summed_));
  AddNormOfSums(queue_, *params, AsBf16(params->out));
}

}  // namespace kdtree::cuda
