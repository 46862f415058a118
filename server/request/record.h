#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "engine/request.h"

namespace kdtree {

// The header in which a client may name its request, and learns its name.
inline constexpr char kRequestIdHeader[] = "x-request-id";

// Follows one request of either protocol into the metrics, and ends as one line
// of the log. It never sees a prompt, and keeps no text of an answer.
// Thread-safe.
class RequestRecord {
 public:
  using Clock = std::chrono::steady_clock;

  struct Arrival {
    const char* protocol = "";
    std::string_view peer;
    std::string_view route;
    std::string_view id;  // The client's, if it gave one.
  };

  // How far one answer has come. A request with `n` choices has several.
  struct Progress {
    int prompt_tokens = 0;
    int tokens = 0;
    Clock::time_point first_token;
    Clock::time_point last_token;
  };

  explicit RequestRecord(const Arrival& arrival);

  // Only a label: nothing is looked up by it, so two requests may share one.
  const std::string& id() const { return id_; }

  void NoteAdmission(const Usage& usage, Progress& answer);
  void NoteDelta(const Delta& delta, Progress& answer);
  void NoteFailure(absl::StatusCode code);  // The first one counts.

  // Call it once.
  void End();

 private:
  const char* const protocol_;
  const std::string peer_;
  const std::string route_;
  const std::string id_;
  const Clock::time_point arrival_ = Clock::now();

  std::mutex mutex_;
  absl::StatusCode code_ = absl::StatusCode::kOk;
  Usage usage_;                   // Summed over its answers.
  const char* finish_ = nullptr;  // Of the last to finish.
  std::optional<double> queue_seconds_;
  std::optional<double> first_token_seconds_;
};

}  // namespace kdtree
