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

/// A thread that ends one rank's waits when a peer is late, dead or has withdrawn. It reads the
/// signal pad, and makes no CUDA call. The rank counts as present for as long as this lives.
class PeerWatchdog {
 public:
  /// `aborted` may be null.
  PeerWatchdog(SignalPad pad, AbortFlag aborted);
  PeerWatchdog(const PeerWatchdog&) = delete;
  PeerWatchdog& operator=(const PeerWatchdog&) = delete;
  ~PeerWatchdog();

  /// Returns the number of the next round, whose clock starts when this rank has arrived in it.
  std::uint32_t watch(const Call& call, std::chrono::milliseconds timeout);

 private:
  struct Wait {
    Call call;
    std::chrono::milliseconds timeout;
  };

  void run();
  void poll();
  void release_waits() const;

  SignalPad pad_;
  AbortFlag aborted_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool entered_ = false;
  bool stopping_ = false;
  std::uint32_t last_round_ = kInitialRound;
  /// One for each round up to `last_round_`, but for those that this rank has left.
  std::deque<Wait> waits_;
  std::optional<Backoff> clock_;  ///< It times the first of them.
  std::thread thread_;
};

}  // namespace fp8comm::detail::peer
