#include "tests/kernels/thread_rendezvous.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kdtree {
namespace {

using Round = std::vector<std::optional<std::string>>;  // By rank.

struct Meeting {
  std::mutex mutex;
  std::condition_variable arrived;
  std::shared_ptr<Round> open;  // Null until a rank calls.
};

class ThreadRendezvous final : public Rendezvous {
 public:
  ThreadRendezvous(std::shared_ptr<Meeting> meeting, int rank, int ranks)
      : meeting_(std::move(meeting)), rank_(rank), ranks_(ranks) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  absl::StatusOr<std::vector<std::string>> AllGather(
      std::string mine, std::chrono::milliseconds limit) override {
    std::unique_lock lock(meeting_->mutex);
    if (!meeting_->open) meeting_->open = std::make_shared<Round>(ranks_);
    const std::shared_ptr<Round> round = meeting_->open;
    (*round)[rank_] = std::move(mine);
    const auto first_absent = [&] {
      return std::find(round->begin(), round->end(), std::nullopt) -
             round->begin();
    };
    const auto complete = [&] { return first_absent() == ranks_; };
    if (complete()) {
      meeting_->open = nullptr;
      meeting_->arrived.notify_all();
    } else if (!meeting_->arrived.wait_for(lock, limit, complete)) {
      return absl::DeadlineExceededError(absl::StrCat("rank ", first_absent(),
                                                      " did not arrive in ",
                                                      limit.count(), " ms"));
    }
    std::vector<std::string> all;
    for (const auto& bytes : *round) all.push_back(bytes.value_or(""));
    return all;
  }

 private:
  std::shared_ptr<Meeting> meeting_;
  int rank_;
  int ranks_;
};

}  // namespace

std::vector<std::unique_ptr<Rendezvous>> MakeThreadRendezvous(int ranks) {
  const auto meeting = std::make_shared<Meeting>();
  std::vector<std::unique_ptr<Rendezvous>> all(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    all[rank] = std::make_unique<ThreadRendezvous>(meeting, rank, ranks);
  }
  return all;
}

}  // namespace kdtree
