#include "src/transport/mailbox.hpp"

#include <algorithm>

#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

void Mailbox::transfer(const Call& call, int rank, std::span<const PeerBuffer> sends,
                       std::span<const PeerBuffer> receives) {
  synchronize(call.stream);
  std::deque<PendingSend> pending;
  std::unique_lock lock(mutex_);
  try {
    for (const PeerBuffer& buffer : sends)
      queues_[{rank, buffer.peer, channel_of(call)}].push_back(
          &pending.emplace_back(PendingSend{buffer, call.stream}));
    changed_.notify_all();
    for (const PeerBuffer& buffer : receives) receive(call, rank, buffer, lock);
    for (const PendingSend& send : pending)
      wait(call, send.buffer.peer, lock, [&] { return send.state == PendingSend::kDone; });
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
    changed_.notify_all();
    // Nobody may take away memory that is being read.
    for (const PendingSend& send : pending)
      queues_[{rank, send.buffer.peer, channel_of(call)}].clear();
    changed_.wait(lock, [&] {
      return std::ranges::count(pending, PendingSend::kTaken, &PendingSend::state) == 0;
    });
    throw;
  }
}

void Mailbox::leave(int rank) {
  const std::scoped_lock lock(mutex_);
  gone_.insert(rank);
  changed_.notify_all();
}

void Mailbox::wait(const Call& call, int peer, std::unique_lock<std::mutex>& lock,
                   const std::function<bool()>& ready) {
  if (!changed_.wait_for(lock, timeout_,
                         [&] { return ready() || failure_ || gone_.contains(peer); }))
    throw timed_out(call, timeout_);
  if (ready()) return;
  if (failure_) std::rethrow_exception(failure_);
  throw has_gone(call, peer);
}

void Mailbox::receive(const Call& call, int rank, const PeerBuffer& buffer,
                      std::unique_lock<std::mutex>& lock) {
  std::deque<PendingSend*>& queue = queues_[{buffer.peer, rank, channel_of(call)}];
  wait(call, buffer.peer, lock, [&] { return !queue.empty(); });
  PendingSend& send = *queue.front();
  if (send.buffer.bytes != buffer.bytes)
    throw wrong_size(call, buffer.peer, send.buffer.bytes, rank, buffer.bytes);
  queue.pop_front();
  send.state = PendingSend::kTaken;
  lock.unlock();
  std::exception_ptr error;
  try {
    copy_between_devices(buffer.data, call.stream, send.buffer.data, send.stream, buffer.bytes);
    synchronize(call.stream);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  send.state = PendingSend::kDone;
  changed_.notify_all();
  if (error) std::rethrow_exception(error);
}

}  // namespace fp8comm::detail
