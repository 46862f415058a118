#include "server/intake.h"

#include <utility>

#include "absl/strings/str_cat.h"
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
  } else if (readers_.queued() < kMaxQueuedLargeRequests) {
    readers_.Post(std::move(read));
  } else {
    return absl::ResourceExhaustedError(absl::StrCat(
        kMaxQueuedLargeRequests,
        " large requests are waiting to be read; try again later"));
  }
  return absl::OkStatus();
}

}  // namespace kdtree
