#include "server/systemd.h"

#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"

namespace kdtree {
namespace {

constexpr std::chrono::seconds kSlack(30);

void ExtendTimeout(std::chrono::microseconds time) {
  sd_notify(0, absl::StrCat("EXTEND_TIMEOUT_USEC=", time.count()).c_str());
}

}  // namespace

Systemd::Systemd() {
  uint64_t microseconds = 0;
  watchdog_ = sd_watchdog_enabled(0, &microseconds) > 0;
  if (watchdog_) {
    period_ = std::min<Clock::duration>(
        period_, std::chrono::microseconds(microseconds / 4));
  }
}

void Systemd::StillStarting() {
  if (Due()) ExtendTimeout(kSlack);
}

void Systemd::StillWorking() {
  if (watchdog_ && Due()) sd_notify(0, "WATCHDOG=1");
}

void Systemd::Ready() { sd_notify(0, "READY=1"); }

void Systemd::Stopping(std::chrono::seconds drain_timeout) {
  sd_notify(0, "STOPPING=1");
  ExtendTimeout(drain_timeout + kSlack);
}

bool Systemd::Due() {
  const Clock::time_point now = Clock::now();
  if (now < next_) return false;
  next_ = now + period_;
  return true;
}

}  // namespace kdtree
