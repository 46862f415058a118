#include "kernels/cuda/side_queue.h"

#include "kernels/cuda/move_pages.h"

namespace kdtree::cuda {
namespace {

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

SideQueue::SideQueue(Queue& main) : main_(main), side_(UrgentQueue(main)) {
  main_.Note(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
}

SideQueue::~SideQueue() {
  cudaEventDestroy(event_);
  cudaStreamDestroy(side_.stream());
}

void SideQueue::Join() {
  Order(side_, main_);
  main_.Note(side_.error());
}

void SideQueue::Copy(void* to, const void* from, size_t bytes) {
  side_.MakeCurrent();
  side_.Note(
      cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, side_.stream()));
}

void SideQueue::MovePages(const MovePagesParams& params) {
  cuda::MovePages(side_, params);
}

// A wait is for the event as it stands at the call, so one event serves all.
void SideQueue::Order(const Queue& first, const Queue& second) {
  main_.MakeCurrent();
  main_.Note(cudaEventRecord(event_, first.stream()));
  main_.Note(cudaStreamWaitEvent(second.stream(), event_));
}

}  // namespace kdtree::cuda
