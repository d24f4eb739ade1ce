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
  Warden(Board board, std::chrono::milliseconds timeout);
  Warden(const Warden&) = delete;
  Warden& operator=(const Warden&) = delete;
  ~Warden();

  /// Numbers the next round. Its clock starts when this rank has arrived in it.
  std::uint32_t watch(const Call& call);

  void set_timeout(std::chrono::milliseconds timeout);

 private:
  void run();
  void look();
  void release() const;

  Board board_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::chrono::milliseconds timeout_;
  bool entered_ = false;
  bool stopping_ = false;
  std::uint32_t last_round_ = kRoundZero;
  /// The last is that of `last_round_`. Those of rounds that this rank has left are dropped.
  std::deque<Call> calls_;
  std::optional<Backoff> clock_;  ///< Of the first.
  std::thread thread_;
};

}  // namespace fp8comm::detail::peer
