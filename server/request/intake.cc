#include "server/request/intake.h"

#include <utility>

#include "base/status.h"
#include "server/limits.h"

namespace kdtree {

void Intake::Open(Engine& engine, std::string model_name) {
  model_name_ = std::move(model_name);
  engine_ = &engine;
  phase_ = Phase::kOpen;
}

absl::Status Intake::status() const {
  const Phase phase = phase_;
  if (phase == Phase::kOpen) return absl::OkStatus();
  return absl::UnavailableError(phase == Phase::kLoading
                                    ? "the model is still loading"
                                    : "the server is shutting down");
}

absl::Status Intake::RunReader(size_t request_bytes,
                               std::function<void()> read) {
  RETURN_IF_ERROR(status());
  if (request_bytes <= kMaxSmallRequestBytes) {
    read();
  } else if (!Queue(readers_, kMaxQueuedLargeRequests, request_bytes,
                    std::move(read))) {
    return absl::ResourceExhaustedError(
        "too many large requests are waiting to be read; try again later");
  }
  return absl::OkStatus();
}

absl::Status Intake::RunValidator(bool compiles, size_t request_bytes,
                                  std::function<void()> validate) {
  if (!compiles) {
    validate();
  } else if (!Queue(compilers_, kMaxQueuedCompilations, request_bytes,
                    std::move(validate))) {
    return absl::ResourceExhaustedError(
        "too many schemas are waiting to be compiled; try again later");
  }
  return absl::OkStatus();
}

bool Intake::Queue(WorkerPool& pool, size_t most, size_t request_bytes,
                   std::function<void()> task) {
  if (pool.queued() >= most ||
      queued_bytes_ + request_bytes > kMaxQueuedLargeBytes) {
    return false;
  }
  queued_bytes_ += request_bytes;
  pool.Post([this, request_bytes, task = std::move(task)] {
    queued_bytes_ -= request_bytes;
    task();
  });
  return true;
}

}  // namespace kdtree
