#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "base/worker_pool.h"
#include "engine/engine.h"
#include "engine/request.h"
#include "server/request/record.h"

namespace kdtree {

// Carries one answer from the engine to a transport. The scheduler's thread
// only appends to a buffer here; serialising and writing happen on `senders`.
// Deltas merge while the transport is busy, so a slow client gets fewer and
// larger messages, and a unary answer is simply a stream merged to its end.
//
// Thread-safe. Create it with std::make_shared.
class Relay final : public Listener,
                    public std::enable_shared_from_this<Relay> {
 public:
  enum class Mode { kStream, kWhole };

  // Gets any number of unfinished deltas (none with kWhole), each of which it
  // must answer with Sent(). Then it gets exactly one finished delta or error,
  // and is never called again.
  using Send = std::function<void(const absl::StatusOr<Delta>&)>;

  // `senders` must last until the final call of `send`. `record`, unless it
  // is null, hears how the answer goes.
  Relay(Mode mode, WorkerPool& senders, Send send,
        std::shared_ptr<RequestRecord> record = nullptr);

  // Submits `request`. `engine` must last until this has returned and `send`
  // has had its final call.
  void Start(Engine& engine, Request request);

  // The transport has dealt with the last delta and can take another.
  void Sent();

  // Ends the answer with `why`, here and in the engine, unless it has ended
  // already. May come before Start.
  void Cancel(const absl::Status& why);

  bool ended() const;

  void OnAdmission(const Usage& usage) override;
  void OnDelta(Delta delta) override;
  void OnError(absl::Status error) override;

 private:
  // These three require `mutex_`.
  bool EndedLocked() const;
  bool FailLocked(const absl::Status& error);  // False if it came too late.
  void PostFlushLocked();

  void Flush();

  const Mode mode_;
  WorkerPool& senders_;
  const Send send_;
  const std::shared_ptr<RequestRecord> record_;

  mutable std::mutex mutex_;
  Engine* engine_ = nullptr;  // Set, with `id_`, once Submit has returned.
  RequestId id_ = 0;
  RequestRecord::Progress progress_;
  Delta unsent_;
  bool finished_ = false;  // The engine's last delta has come.
  absl::Status error_;
  bool sending_ = false;  // From posting a flush until Sent().
};

}  // namespace kdtree
