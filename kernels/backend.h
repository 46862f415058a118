// A device as one rank sees it: its ops, its memory and its queue.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/limits.h"
#include "kernels/ops.h"

namespace kdtree {

// Uninitialized, aligned to 256 bytes. Must not outlive its Backend.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

struct MemoryInfo {
  size_t free = 0;
  size_t total = 0;
};

// A second queue, whose work runs beside a back end's ops and never waits for
// another rank. It cannot be recorded, and must not outlive its Backend.
class CopyQueue {
 public:
  virtual ~CopyQueue() = default;

  // Its later work waits for the ops so far.
  virtual void Fork() = 0;
  // Later ops wait for its work so far, and take on that work's failure.
  virtual void Join() = 0;

  // As the back end's, but all memory is the device's or pinned.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  virtual void MovePages(const MovePagesParams& params) = 0;
};

// Use a Backend from one thread at a time.
class Backend : public Ops {
 public:
  // A point in the queue. Only the latest kOpenMarks can be waited for.
  using Mark = uint64_t;
  static constexpr int kOpenMarks = 16;

  virtual std::string name() const = 0;
  virtual MemoryInfo memory() const = 0;

  virtual size_t real_size() const = 0;  // Bytes in a Real.
  virtual size_t ExpertBytes(const ExpertBank& bank) const = 0;  // Of each.
  virtual size_t ScratchBytes(const OpLimits& limits) const = 0;

  // Allocates ScratchBytes(limits). Call it once, before any op but PackExperts
  // and FillRandom.
  virtual absl::Status Reserve(const OpLimits& limits) = 0;

  virtual absl::StatusOr<Buffer> Allocate(size_t bytes) = 0;

  // Host memory that Copy can use without blocking.
  virtual absl::StatusOr<Buffer> AllocatePinned(size_t bytes) = 0;

  // Enqueues a copy in any direction. Pinned memory is in use until a later
  // mark is reached; other host memory only until the call returns.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;

  virtual std::unique_ptr<CopyQueue> OpenCopyQueue() = 0;

  virtual bool has_graphs() const = 0;

  // Records the ops that `enqueue` issues, without running them, and returns a
  // function that enqueues them again. A back end without graphs returns
  // `enqueue` itself, so what that captures must outlive the result.
  // Collective.
  virtual absl::StatusOr<std::function<void()>> Record(
      std::function<void()> enqueue) = 0;

  virtual Mark PlaceMark() = 0;

  // Blocks until all that was enqueued before `mark` has run. Once anything has
  // failed, returns that failure for good.
  virtual absl::Status Wait(Mark mark) = 0;

  // The device's own time between two marks. REQUIRES: both have been reached.
  virtual double Seconds(Mark from, Mark to) = 0;

  // Blocks until every rank has called. A collective op waits only briefly for
  // the others, so call this after work that some ranks finish far sooner.
  virtual absl::Status AwaitPeers() { return absl::OkStatus(); }

  // How the ranks are joined, and what was measured to choose that, as lines of
  // text. Empty where there was no choice.
  virtual std::string DescribeLinks() const { return ""; }

  absl::Status Finish() { return Wait(PlaceMark()); }
};

}  // namespace kdtree
