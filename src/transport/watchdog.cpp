#include "src/transport/watchdog.hpp"

#include <optional>

#include "src/runtime/backoff.hpp"

namespace fp8comm::detail {

Watchdog::Watchdog(int device, std::chrono::milliseconds timeout, Hooks hooks)
    : timeout_(timeout), hooks_(std::move(hooks)), thread_([this, device] { run(device); }) {}

Watchdog::~Watchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  thread_.join();
}

void Watchdog::watch(const Call& call, gpu::Event start, gpu::Event end) {
  const std::scoped_lock lock(mutex_);
  transfers_.push_back({call, std::move(start), std::move(end)});
  if (transfers_.size() == 1) changed_.notify_all();
}

void Watchdog::fail(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

void Watchdog::check() const {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Watchdog::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ || (transfers_.empty() && !failure_); });
}

void Watchdog::run(int device) {
  try {
    gpu::set_device(device);
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || failure_ || !transfers_.empty(); });
      if (failure_) break;
      if (transfers_.empty()) return;
      const Transfer oldest = transfers_.front();
      lock.unlock();
      follow(oldest);
      lock.lock();
      transfers_.pop_front();
      if (transfers_.empty()) changed_.notify_all();
    }
  } catch (...) {
    fail(std::current_exception());
  }
  hooks_.release();
  const std::scoped_lock lock(mutex_);
  ended_ = true;
  changed_.notify_all();
}

void Watchdog::follow(const Transfer& transfer) {
  std::optional<Backoff> clock;
  while (!gpu::is_done(transfer.end)) {
    check();
    try {
      hooks_.probe(transfer.call);
    } catch (...) {
      std::rethrow_exception(after_waiting(clock.value_or(Backoff()).waited()));
    }
    if (!clock && gpu::is_done(transfer.start)) clock.emplace();
    if (clock && clock->waited() > timeout_) throw timed_out(transfer.call, clock->waited());
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace fp8comm::detail
