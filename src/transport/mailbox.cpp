#include "src/transport/mailbox.hpp"

#include <algorithm>

#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

void Mailbox::transfer(const Call& call, int rank, std::span<const Parcel> sends,
                       std::span<const Parcel> receives) {
  finish(call.stream);
  std::deque<Letter> letters;
  const auto none_is = [&](Letter::State state) {
    return std::ranges::count(letters, state, &Letter::state) == 0;
  };
  std::unique_lock lock(mutex_);
  try {
    for (const Parcel& parcel : sends)
      queues_[{rank, parcel.peer}].push_back(&letters.emplace_back(Letter{parcel, call.stream}));
    changed_.notify_all();
    for (const Parcel& parcel : receives) receive(call, rank, parcel, lock);
    wait(call, lock, [&] { return none_is(Letter::kWaiting) && none_is(Letter::kTaken); });
  } catch (...) {
    if (!failure_) failure_ = std::current_exception();
    changed_.notify_all();
    // Nobody may take away memory that is being read.
    for (Letter& letter : letters) std::erase(queues_[{rank, letter.parcel.peer}], &letter);
    changed_.wait(lock, [&] { return none_is(Letter::kTaken); });
    throw;
  }
}

void Mailbox::receive(const Call& call, int rank, const Parcel& parcel,
                      std::unique_lock<std::mutex>& lock) {
  std::deque<Letter*>& queue = queues_[{parcel.peer, rank}];
  wait(call, lock, [&] { return !queue.empty(); });
  Letter& letter = *queue.front();
  if (letter.parcel.bytes != parcel.bytes)
    throw wrong_size(call, parcel.peer, letter.parcel.bytes, rank, parcel.bytes);
  queue.pop_front();
  letter.state = Letter::kTaken;
  lock.unlock();
  std::exception_ptr error;
  try {
    copy_across(parcel.data, call.stream, letter.parcel.data, letter.stream, parcel.bytes);
    finish(call.stream);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  letter.state = Letter::kDone;
  changed_.notify_all();
  if (error) std::rethrow_exception(error);
}

}  // namespace fp8comm::detail
