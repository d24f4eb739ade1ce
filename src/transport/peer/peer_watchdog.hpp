#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "src/runtime/backoff.hpp"
#include "src/transport/call.hpp"
#include "src/transport/peer/signal_pad.hpp"

namespace fp8comm::detail::peer {

/// A thread that ends every wait of one rank. It reads the pad, and makes no CUDA call. The rank
/// is present on the pad for as long as this lives.
class PeerWatchdog {
 public:
  /// `aborted` may be null.
  PeerWatchdog(SignalPad pad, AbortFlag aborted);
  PeerWatchdog(const PeerWatchdog&) = delete;
  PeerWatchdog& operator=(const PeerWatchdog&) = delete;
  ~PeerWatchdog();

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

  SignalPad pad_;
  AbortFlag aborted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool entered_ = false;
  bool stopping_ = false;
  std::uint32_t last_round_ = kFirstEpoch;
  /// The last is that of `last_round_`. Those of rounds that this rank has left are dropped.
  std::deque<Wait> waits_;
  std::optional<Backoff> clock_;  ///< Of the first.
  std::thread thread_;
};

}  // namespace fp8comm::detail::peer
