#include "src/transport/peer/board.hpp"

#include <cerrno>
#include <mutex>
#include <string_view>

#include "fp8comm/error.hpp"

namespace fp8comm::detail::peer {

Board::Board(std::shared_ptr<Segment> segment, int rank, int size)
    : segment_(std::move(segment)), rank_(rank), size_(size) {
  segment_->reserve(0, kBytes);
}

void Board::enter() const {
  Seat& own = seat(rank_);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&own.alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&own.alive);
  for (std::uint32_t* counter : {&own.arrived, &own.finished, &own.queued})
    store(*counter, kRoundZero);
  store(own.present, 1);
}

void Board::leave() const {
  store(seat(rank_).present, 0);
  pthread_mutex_unlock(&seat(rank_).alive);
}

bool Board::is_present(int rank) const {
  Seat& theirs = seat(rank);
  if (load(theirs.present) == 0) return false;
  const int status = pthread_mutex_trylock(&theirs.alive);
  if (status == EBUSY) return true;
  store(theirs.present, 0);
  if (status == 0 || status == EOWNERDEAD) pthread_mutex_unlock(&theirs.alive);
  return false;
}

bool Board::is_anyone_present() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (is_present(rank)) return true;
  }
  return false;
}

void Board::resign(const std::exception& error) const {
  Seat& own = seat(rank_);
  std::string_view(error.what()).copy(own.resignation.data(), own.resignation.size() - 1);
  store(own.resigned, 1);
}

void Board::fail(const std::exception& error) const {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (has_failed()) return;
  Seat& own = seat(rank_);
  own.timed_out = dynamic_cast<const Timeout*>(&error) != nullptr;
  std::string_view(error.what()).copy(own.reason.data(), own.reason.size() - 1);
  std::uint32_t none = 0;
  std::atomic_ref(words().failed).compare_exchange_strong(none, rank_ + 1);
}

void Board::check() const {
  const std::uint32_t failed = load(words().failed);
  if (failed == 0) return;
  const Seat& first = seat(static_cast<int>(failed) - 1);
  if (first.timed_out) throw Timeout(first.reason.data());
  throw CommunicationError(first.reason.data());
}

}  // namespace fp8comm::detail::peer
