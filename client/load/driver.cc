#include "client/load/driver.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/load/tables.h"
#include "client/load/workload.h"
#include "client/terminal.h"

namespace kdtree::load {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

float MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<float, std::milli>(Clock::now() - start).count();
}

class Driver {
 public:
  Driver(Endpoint& endpoint, const Workload& workload, const Load& load,
         const Samples& saved)
      : endpoint_(endpoint), workload_(workload), load_(load), saved_(saved) {}

  Samples Run() && {
    std::thread progress(&Driver::ShowProgress, this);
    for (int index = 0; index < load_.conversations(); ++index) {
      std::thread(&Driver::Converse, this, index, Admit(index)).detach();
    }
    progress.join();
    std::sort(
        samples_.pointer_begin(), samples_.pointer_end(),
        [](const Sample* a, const Sample* b) { return Precedes(*a, *b); });
    return std::move(samples_);
  }

 private:
  // Waits until conversation `index` may start, and returns when it was due. A
  // scheduled one is due however late the client is, or a slow server would
  // hide its own queue.
  Clock::time_point Admit(int index) {
    const bool scheduled = load_.concurrency() == 0;
    const Clock::time_point due =
        start_ + std::chrono::round<Clock::duration>(
                     Seconds(scheduled ? load_.arrivals_s(index) : 0));
    std::this_thread::sleep_until(due);
    const int limit = scheduled ? kMaxOpenConversations : load_.concurrency();
    std::unique_lock lock(mutex_);
    one_ended_.wait(lock, [&] { return open_ < limit; });
    ++open_;
    return scheduled ? due : Clock::now();
  }

  void Converse(int index, Clock::time_point due) {
    const auto [lap, place] = std::div(index, workload_.conversations_size());
    const Conversation& conversation = workload_.conversations(place);
    // A prompt that comes round again must not be found in the cache.
    Query query = {
        .chat = conversation.chat(),
        .messages = {conversation.history().begin(),
                     conversation.history().end()},
        .tools = {conversation.tools().begin(), conversation.tools().end()},
        .max_tokens = conversation.max_tokens(),
        .temperature = workload_.temperature(),
        .ignore_eos = workload_.ignore_eos(),
        .cache_salt = absl::StrCat("bench-", salt_, "-", lap)};
    bool failed = false;
    for (int turn = 0; turn < conversation.turns_size() && !failed; ++turn) {
      query.messages.push_back(Message("user", conversation.turns(turn)));
      Sample sample = Ask(query, turn == 0 ? due : Clock::now());
      sample.set_conversation(index);
      sample.set_turn(turn);
      const Sample* earlier = FindAnswer(saved_, sample);
      query.messages.push_back(
          Message("assistant", earlier ? earlier->text() : sample.text()));
      failed = !sample.error().empty();

      const std::lock_guard lock(mutex_);
      failures_ += failed;
      tokens_ += sample.usage().completion_tokens();
      samples_.Add(std::move(sample));
    }
    // Run may return once this lock is free.
    const std::lock_guard lock(mutex_);
    --open_;
    ++ended_;
    one_ended_.notify_all();
  }

  Sample Ask(const Query& query, Clock::time_point due) const {
    Sample sample;
    sample.set_arrival_s(Seconds(due - start_).count());
    const absl::StatusOr<v1::Usage> usage = endpoint_.Stream(
        query, [&](const std::string& reasoning, const std::string& text) {
          sample.add_chunks_ms(MillisecondsSince(due));
          sample.mutable_reasoning()->append(reasoning);
          sample.mutable_text()->append(text);
        });
    sample.set_end_ms(MillisecondsSince(due));
    if (usage.ok()) {
      *sample.mutable_usage() = *usage;
    } else {
      sample.set_error(Printable(usage.status().ToString()));
    }
    return sample;
  }

  // Returns when every conversation has ended.
  void ShowProgress() {
    const bool terminal = isatty(STDERR_FILENO) != 0;
    const Seconds period(terminal ? 0.25 : 10);
    for (bool done = false; !done;) {
      std::unique_lock lock(mutex_);
      done = one_ended_.wait_for(
          lock, period, [&] { return ended_ == load_.conversations(); });
      const std::string line = absl::StrFormat(
          "%s: %d/%d done, %d open, %d failed, %d tokens, %.0f s",
          LoadName(load_), ended_, load_.conversations(), open_, failures_,
          tokens_, Seconds(Clock::now() - start_).count());
      lock.unlock();
      std::cerr << absl::StrCat(terminal ? "\r\x1b[K" : "", line,
                                done || !terminal ? "\n" : "");
    }
  }

  Endpoint& endpoint_;
  const Workload& workload_;
  const Load& load_;
  const Samples& saved_;
  const unsigned salt_ = std::random_device()();
  const Clock::time_point start_ = Clock::now();

  std::mutex mutex_;  // Guards what follows.
  std::condition_variable one_ended_;
  int open_ = 0;
  int ended_ = 0;
  int failures_ = 0;
  int64_t tokens_ = 0;
  Samples samples_;
};

}  // namespace

Samples Drive(Endpoint& endpoint, const Workload& workload, const Load& load,
              const Samples& saved) {
  return Driver(endpoint, workload, load, saved).Run();
}

}  // namespace kdtree::load
