#include "src/transport/peer/warden.hpp"

#include <fmt/format.h>

namespace fp8comm::detail::peer {

using namespace std::chrono_literals;

Warden::Warden(Board board, AbortFlag aborted)
    : board_(std::move(board)), aborted_(std::move(aborted)), thread_([this] { run(); }) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return entered_; });
}

Warden::~Warden() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  thread_.join();
}

std::uint32_t Warden::watch(const Call& call, std::chrono::milliseconds timeout) {
  const std::scoped_lock lock(mutex_);
  waits_.push_back({call, timeout});
  return ++last_round_;
}

void Warden::run() {
  board_.enter();
  std::unique_lock lock(mutex_);
  entered_ = true;
  changed_.notify_all();
  while (!changed_.wait_for(lock, 10ms, [&] { return stopping_; })) {
    try {
      if (!board_.has_failed()) look();
    } catch (const std::exception& error) {
      board_.fail(error);
    }
    if (board_.has_failed()) release();
  }
  board_.leave();
}

void Warden::look() {
  const std::uint32_t round = load(board_.seat(board_.rank()).arrived);
  while (waits_.size() > last_round_ - round + std::size_t{1}) {
    waits_.pop_front();
    clock_.reset();
  }
  if (waits_.size() <= last_round_ - round) return;

  const auto& [call, timeout] = waits_.front();
  const auto is_late = [&](int peer) {
    return !has_reached(load(board_.seat(peer).arrived), round);
  };
  std::optional<int> late;
  for (int peer = 0; peer < board_.size(); ++peer) {
    if (!is_late(peer)) continue;
    if (!clock_) clock_.emplace();
    Seat& seat = board_.seat(peer);
    const bool resigned = load(seat.resigned) != 0 && !has_reached(load(seat.queued), round);
    // It may have arrived just before it left.
    if (resigned || (!board_.is_present(peer) && is_late(peer))) {
      throw CommunicationError(fmt::format(
          "{} failed after {} ms: rank {} {}{}", describe(call), clock_->waited().count(), peer,
          resigned ? "has stopped at " : "has died, or destroyed its communicator",
          resigned ? seat.resignation.data() : ""));
    }
    late = late.value_or(peer);
  }
  if (!late || !clock_) return;
  if (aborted_ && *aborted_) {
    throw CommunicationError(fmt::format("{} failed after {} ms: rank {} has aborted the group",
                                         describe(call), clock_->waited().count(), board_.rank()));
  }
  if (clock_->waited() <= timeout) return;
  throw Timeout(
      fmt::format("{} timed out after {} ms: rank {} is stalled, or did not make this call",
                  describe(call), clock_->waited().count(), *late));
}

// At every look, since arrivals that are still queued set the counters back.
void Warden::release() const {
  constexpr std::uint32_t kFarAhead = 1U << 30;
  for (int peer = 0; peer < board_.size(); ++peer)
    store(board_.seat(peer).arrived, last_round_ + kFarAhead);
}

}  // namespace fp8comm::detail::peer
