#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// Transfers between pairs of threads. The receiver copies, and the sender waits until it has.
class Mailbox {
 public:
  explicit Mailbox(std::chrono::milliseconds timeout) : timeout_(timeout) {}

  void transfer(const Call& call, int rank, std::span<const Parcel> sends,
                std::span<const Parcel> receives);

 private:
  struct Letter {
    enum State : std::uint8_t { kWaiting, kTaken, kDone };

    Parcel parcel;
    Stream stream;
    State state = kWaiting;
  };

  void receive(const Call& call, int rank, const Parcel& parcel,
               std::unique_lock<std::mutex>& lock);

  template <class Ready>
  void wait(const Call& call, std::unique_lock<std::mutex>& lock, Ready ready) {
    if (!changed_.wait_for(lock, timeout_, [&] { return ready() || failure_; }))
      throw timed_out(call, timeout_);
    if (!ready()) std::rethrow_exception(failure_);
  }

  std::chrono::milliseconds timeout_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::pair<int, int>, std::deque<Letter*>> queues_;  ///< By sender and receiver.
  std::exception_ptr failure_;
};

}  // namespace fp8comm::detail
