#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "base/worker_pool.h"
#include "engine/engine.h"

namespace kdtree {

// What each front end needs between its sockets and the engine: whether
// requests are being taken, and the threads that read them and write their
// answers. Thread-safe.
class Intake {
 public:
  // Call once. `engine` must outlive this.
  void Open(Engine& engine, std::string model_name);
  void Close() { phase_ = Phase::kClosed; }

  // Unavailable before Open and after Close.
  absl::Status status() const;

  // Runs `read` here, or on a reader thread if the request is large. After an
  // error it never runs.
  absl::Status RunReader(size_t request_bytes, std::function<void()> read);

  // Likewise, but it goes to a compiler thread if it `compiles` a grammar.
  absl::Status RunValidator(bool compiles, size_t request_bytes,
                            std::function<void()> validate);

  // These two require that status() has been OK.
  Engine& engine() const { return *engine_; }
  const std::string& model_name() const { return model_name_; }

  // Null before Open. Once it is not, model_name() may be read too.
  const Engine* loaded_engine() const { return engine_; }

  WorkerPool& senders() { return senders_; }

 private:
  enum class Phase { kLoading, kOpen, kClosed };

  // False if `pool` has `most` tasks, or too many bytes are waiting.
  bool Queue(WorkerPool& pool, size_t most, size_t request_bytes,
             std::function<void()> task);

  static constexpr int kReaderThreads = 4;
  static constexpr int kCompilerThreads = 4;
  static constexpr int kSenderThreads = 2;

  std::atomic<Phase> phase_ = Phase::kLoading;
  std::atomic<Engine*> engine_ = nullptr;  // Publishes the name.
  std::string model_name_;
  std::atomic<size_t> queued_bytes_ = 0;  // For the readers and compilers.
  WorkerPool senders_{kSenderThreads};
  WorkerPool compilers_{kCompilerThreads};
  WorkerPool readers_{kReaderThreads};  // Joined first: they post to the rest.
};

}  // namespace kdtree
