#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// Transfers between pairs of threads. The receiver copies, and the sender waits until it has.
class Mailbox {
 public:
  explicit Mailbox(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  void transfer(const Call& call, int rank, std::span<const PeerBuffer> sends,
                std::span<const PeerBuffer> receives);

  /// Marks `rank` as gone, so that whoever waits for it fails at once.
  void leave(int rank);

 private:
  struct PendingSend {
    enum State : std::uint8_t { kWaiting, kTaken, kDone };

    PeerBuffer buffer;
    Stream stream;
    State state = kWaiting;
  };

  void receive(const Call& call, int rank, const PeerBuffer& buffer,
               std::unique_lock<std::mutex>& lock);

  void wait(const Call& call, int peer, std::unique_lock<std::mutex>& lock,
            const std::function<bool()>& ready);

  std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::array<int, 3>, std::deque<PendingSend*>>
      queues_;  ///< By sender, receiver and channel.
  std::set<int> gone_;
  std::exception_ptr failure_;
};

}  // namespace fp8comm::detail
