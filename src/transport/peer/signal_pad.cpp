#include "src/transport/peer/signal_pad.hpp"

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <string_view>

#include "fp8comm/error.hpp"

namespace fp8comm::detail::peer {

SignalPad::SignalPad(std::shared_ptr<Segment> segment, int own, std::vector<int> node)
    : segment_(std::move(segment)),
      node_(std::move(node)),
      rank_(static_cast<int>(std::ranges::find(node_, own) - node_.begin())) {
  segment_->reserve(0, kBytes);
}

void SignalPad::enter() const {
  RankSignals& own = signals(rank_);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&own.alive, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&own.alive);
  for (std::uint32_t* counter : {&own.arrived, &own.finished, &own.queued})
    store(*counter, kInitialRound);
  store(own.present, 1);
}

void SignalPad::leave() const {
  store(signals(rank_).present, 0);
  pthread_mutex_unlock(&signals(rank_).alive);
}

bool SignalPad::is_present(int rank) const {
  RankSignals& theirs = signals(rank);
  if (load(theirs.present) == 0) return false;
  const int status = pthread_mutex_trylock(&theirs.alive);
  if (status == EBUSY) return true;
  store(theirs.present, 0);
  if (status == 0 || status == EOWNERDEAD) pthread_mutex_unlock(&theirs.alive);
  return false;
}

bool SignalPad::is_anyone_present() const {
  for (int rank = 0; rank < size(); ++rank) {
    if (is_present(rank)) return true;
  }
  return false;
}

void SignalPad::withdraw(const std::exception& error) const {
  RankSignals& own = signals(rank_);
  std::string_view(error.what()).copy(own.withdrawal.data(), own.withdrawal.size() - 1);
  store(own.withdrawn, 1);
}

void SignalPad::fail(const std::exception& error) const {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (has_failed()) return;
  RankSignals& own = signals(rank_);
  own.timed_out = dynamic_cast<const Timeout*>(&error) != nullptr;
  std::string_view(error.what()).copy(own.reason.data(), own.reason.size() - 1);
  std::uint32_t none = 0;
  std::atomic_ref(words().failed).compare_exchange_strong(none, rank_ + 1);
}

void SignalPad::check() const {
  const std::uint32_t failed = load(words().failed);
  if (failed == 0) return;
  const RankSignals& first = signals(static_cast<int>(failed) - 1);
  if (first.timed_out) throw Timeout(first.reason.data());
  throw CommunicationError(first.reason.data());
}

}  // namespace fp8comm::detail::peer
