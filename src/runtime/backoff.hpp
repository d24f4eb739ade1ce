#pragma once

#include <chrono>
#include <thread>

namespace fp8comm::detail {

/// Paces a polling loop: it stays hot while the wait is short, and frees the core once it is long.
class Backoff {
 public:
  void pause() const {
    using namespace std::chrono_literals;
    if (waited() < 100ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }

  [[nodiscard]] std::chrono::milliseconds waited() const {
    return std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace fp8comm::detail
