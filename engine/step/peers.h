// One rank's line to the others. Rank 0, the leader, talks to each follower,
// and followers talk only to it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/model/shard.h"
#include "kernels/rendezvous.h"

namespace kdtree {

// Messages keep their order within a topic.
enum class Topic : uint8_t {
  kCommand,   // To every rank: launch or collect a step.
  kReport,    // To the leader: a step's checksum.
  kExchange,  // Both ways: a part of a collective, then the outcome.
  kProgress,  // To the leader, which only counts it.
  kEnd,       // Both ways, once and last: why the group has ended.
};

struct Message {
  Topic topic = Topic::kEnd;
  std::string body;
};

// Thread-safe. Sending never blocks: a message waits here until a transport
// takes it. The group ends at the first failure on any rank, and from then on
// every wait returns that failure.
class Peers final : public Rendezvous {
 public:
  using Limit = std::optional<std::chrono::milliseconds>;
  using Parts = std::vector<std::string>;  // By rank.

  explicit Peers(Shard shard);

  int rank() const override { return shard_.rank; }
  int ranks() const override { return shard_.ranks; }
  Shard shard() const { return shard_; }

  // The leader's part in these is as any other rank's.
  void SendToLeader(Topic topic, std::string body = "");
  absl::StatusOr<std::string> ReceiveCommand();

  // For the leader alone.
  void SendCommand(const std::string& body);
  void SendCommand(int to, std::string body) {
    Send(to, {Topic::kCommand, std::move(body)});
  }
  absl::StatusOr<Parts> ReceiveFromAll(Topic topic, Limit limit);

  // Collective: the leader combines all parts, and every rank gets the outcome.
  absl::StatusOr<std::string> Exchange(
      std::string mine, const std::function<std::string(const Parts&)>& combine,
      Limit limit = std::nullopt);
  absl::StatusOr<Parts> AllGather(std::string mine,
                                  std::chrono::milliseconds limit) override;

  // Ends the group, unless it has ended, and returns why it did. Cancelled
  // means an orderly stop. To DeadlineExceeded the leader adds who is to blame.
  absl::Status End(absl::Status why);

  // As End, for an error of this rank's own, which gets its name.
  absl::Status Fail(const absl::Status& error);

  // Why the group has ended, or OK if it has not within `patience`.
  absl::Status health(std::chrono::milliseconds patience = {}) const;

  // For the leader, during the start. Ranks that are all stuck reach no wait
  // that could time out, so this ends the group if none has spoken in `limit`.
  absl::Status CheckProgress(std::chrono::milliseconds limit);

  // What the leader adds to a timeout from now on.
  void set_stall_advice(std::string advice);

  // For the transport. TakeFor blocks; do not call it again after Topic::kEnd.
  Message TakeFor(int to);
  void Deliver(int from, Message message);

 private:
  struct Queue {
    std::deque<Message> messages;
    std::condition_variable changed;
  };

  Queue& Inbox(int from, Topic topic);
  void Send(int to, Message message);
  absl::StatusOr<Parts> Receive(Range senders, Topic topic, Limit limit);
  std::string BlameLocked() const;

  const Shard shard_;
  mutable std::mutex mutex_;  // Guards what follows.
  std::vector<Queue> inboxes_;
  std::vector<Queue> outboxes_;  // By rank.
  std::vector<int64_t> heard_;   // Messages from each rank.
  std::chrono::steady_clock::time_point last_heard_ =
      std::chrono::steady_clock::now();
  std::string stall_advice_;
  absl::Status health_;
  mutable std::condition_variable ended_;
};

// Runs `follow` on a thread for each rank but the first, and returns that
// one's Peers. Releasing them ends the group and joins the threads.
std::shared_ptr<Peers> StartThreadRanks(
    int ranks, const std::function<void(Peers&)>& follow);

// "rank 3", or "ranks 3, 5".
std::string NameRanks(const std::vector<int>& ranks);

}  // namespace kdtree
