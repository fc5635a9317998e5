// Lets a long-running CPU kernel respond to signals such as SIGINT.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace rk {

struct InterruptedError {};

// Each kernel call has one instance, which its threads share.
class InterruptChecker {
 public:
  // Only the calling thread polls `is_pending`, at most every 100 ms, because it acquires the GIL.
  explicit InterruptChecker(bool (*is_pending)()) : is_pending_(is_pending) {}

  void throw_if_pending() {
    if (std::this_thread::get_id() == calling_thread_ && !interrupted_) {
      const Clock::time_point now = Clock::now();
      if (last_poll_ == Clock::time_point()) last_poll_ = now;
      if (now - last_poll_ > std::chrono::milliseconds(100)) {
        interrupted_ = is_pending_(), last_poll_ = now;
      }
    }
    if (interrupted_) throw InterruptedError();
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool (*is_pending_)();
  std::thread::id calling_thread_ = std::this_thread::get_id();
  Clock::time_point last_poll_;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace rk
