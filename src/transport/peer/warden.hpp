#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "src/runtime/backoff.hpp"
#include "src/transport/call.hpp"
#include "src/transport/peer/board.hpp"

namespace fp8comm::detail::peer {

/// A thread that ends every wait of one rank. It reads the board, and makes no CUDA call. The rank
/// is present on the board for as long as this lives.
class Warden {
 public:
  /// `aborted` may be null.
  Warden(Board board, AbortFlag aborted);
  Warden(const Warden&) = delete;
  Warden& operator=(const Warden&) = delete;
  ~Warden();

  /// Numbers the next round. Its clock starts when this rank has arrived in it.
  std::uint32_t watch(const Call& call, std::chrono::milliseconds timeout);

 private:
  struct Wait {
    Call call;
    std::chrono::milliseconds timeout;
  };

  void run();
  void look();
  void release() const;

  Board board_;
  AbortFlag aborted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool entered_ = false;
  bool stopping_ = false;
  std::uint32_t last_round_ = kRoundZero;
  /// The last is that of `last_round_`. Those of rounds that this rank has left are dropped.
  std::deque<Wait> waits_;
  std::optional<Backoff> clock_;  ///< Of the first.
  std::thread thread_;
};

}  // namespace fp8comm::detail::peer
