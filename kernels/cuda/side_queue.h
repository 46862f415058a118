#pragma once

#include <cstddef>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

namespace kdtree::cuda {

// A stream beside a rank's own. Its blocks take the first room that the rank's
// kernels leave, and never start early to wait in it.
class SideQueue final : public CopyQueue {
 public:
  explicit SideQueue(Queue& main);
  ~SideQueue() override;

  SideQueue(const SideQueue&) = delete;
  SideQueue& operator=(const SideQueue&) = delete;

  void Fork() override { Order(main_, side_); }
  void Join() override;
  void Copy(void* to, const void* from, size_t bytes) override;
  void MovePages(const MovePagesParams& params) override;

  Queue& queue() { return side_; }

 private:
  void Order(const Queue& first, const Queue& second);

  Queue& main_;
  Queue side_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace kdtree::cuda
