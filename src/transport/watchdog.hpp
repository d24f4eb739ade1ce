#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "src/runtime/gpu.hpp"
#include "src/transport/call.hpp"

namespace fp8comm::detail {

/// A thread that times out the transfers queued on one GPU. It follows them in the order of the
/// calls of watch(), so none may wait for a later one.
class Watchdog {
 public:
  struct Hooks {
    /// Throws if the transfer is known to have failed.
    std::function<void(const Call&)> probe;
    /// Unblocks the streams after a failure. By then check() throws.
    std::function<void()> release;
  };

  Watchdog(int device, std::chrono::milliseconds timeout, Hooks hooks);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// The clock starts when the stream reaches `start`, so that work queued ahead costs no time.
  void watch(const Call& call, gpu::Event start, gpu::Event end);

  /// Records a failure that another thread has met.
  void fail(const std::exception_ptr& error);

  /// Throws the first failure.
  void check() const;

  /// Blocks until every transfer has ended, or the streams have been released.
  void drain();

 private:
  struct Transfer {
    Call call;
    gpu::Event start;
    gpu::Event end;
  };

  void run(int device);
  void follow(const Transfer& transfer);

  std::chrono::milliseconds timeout_;
  Hooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Transfer> transfers_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  bool ended_ = false;
  std::thread thread_;
};

}  // namespace fp8comm::detail
