#include "src/transport/mailbox.hpp"

#include <algorithm>

#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

void Mailbox::transfer(const Call& call, int rank, std::span<const PeerBuffer> sends,
                       std::span<const PeerBuffer> receives) {
  synchronize(call.stream);
  std::deque<Letter> letters;
  std::unique_lock lock(mutex_);
  try {
    for (const PeerBuffer& parcel : sends)
      queues_[{rank, parcel.peer, channel_of(call)}].push_back(
          &letters.emplace_back(Letter{parcel, call.stream}));
    changed_.notify_all();
    for (const PeerBuffer& parcel : receives) receive(call, rank, parcel, lock);
    for (const Letter& letter : letters)
      wait(call, letter.parcel.peer, lock, [&] { return letter.state == Letter::kDone; });
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
    changed_.notify_all();
    // Nobody may take away memory that is being read.
    for (const Letter& letter : letters)
      queues_[{rank, letter.parcel.peer, channel_of(call)}].clear();
    changed_.wait(lock,
                  [&] { return std::ranges::count(letters, Letter::kTaken, &Letter::state) == 0; });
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

void Mailbox::receive(const Call& call, int rank, const PeerBuffer& parcel,
                      std::unique_lock<std::mutex>& lock) {
  std::deque<Letter*>& queue = queues_[{parcel.peer, rank, channel_of(call)}];
  wait(call, parcel.peer, lock, [&] { return !queue.empty(); });
  Letter& letter = *queue.front();
  if (letter.parcel.bytes != parcel.bytes)
    throw wrong_size(call, parcel.peer, letter.parcel.bytes, rank, parcel.bytes);
  queue.pop_front();
  letter.state = Letter::kTaken;
  lock.unlock();
  std::exception_ptr error;
  try {
    copy_between_devices(parcel.data, call.stream, letter.parcel.data, letter.stream, parcel.bytes);
    synchronize(call.stream);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  letter.state = Letter::kDone;
  changed_.notify_all();
  if (error) std::rethrow_exception(error);
}

}  // namespace fp8comm::detail
