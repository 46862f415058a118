#pragma once

#include <chrono>

namespace kdtree {

// Tells systemd how the daemon is doing. Outside a unit of Type=notify, nothing
// here has any effect.
class Systemd {
 public:
  Systemd();

  // Call these as often as you like, for as long as they are true.
  void StillStarting();
  void StillWorking();

  static void Ready();
  static void Stopping(std::chrono::seconds drain_timeout);

 private:
  using Clock = std::chrono::steady_clock;

  bool Due();

  bool watchdog_ = false;
  Clock::duration period_ = std::chrono::seconds(1);
  Clock::time_point next_;
};

}  // namespace kdtree
