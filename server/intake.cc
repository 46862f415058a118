#include "server/intake.h"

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

absl::Status Intake::Admit(size_t request_bytes, std::function<void()> read) {
  RETURN_IF_ERROR(status());
  if (request_bytes <= kMaxSmallRequestBytes) {
    read();
    return absl::OkStatus();
  }
  if (readers_.queued() >= kMaxQueuedLargeRequests ||
      queued_bytes_ + request_bytes > kMaxQueuedLargeBytes) {
    return absl::ResourceExhaustedError(
        "too many large requests are waiting to be read; try again later");
  }
  queued_bytes_ += request_bytes;
  readers_.Post([this, request_bytes, read = std::move(read)] {
    queued_bytes_ -= request_bytes;
    read();
  });
  return absl::OkStatus();
}

}  // namespace kdtree
