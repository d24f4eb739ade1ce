#include "src/transport/peer/peer_watchdog.hpp"

#include <fmt/format.h>

namespace fp8comm::detail::peer {

using namespace std::chrono_literals;

PeerWatchdog::PeerWatchdog(SignalPad pad, AbortFlag aborted)
    : pad_(std::move(pad)), aborted_(std::move(aborted)), thread_([this] { run(); }) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return entered_; });
}

PeerWatchdog::~PeerWatchdog() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
  }
  thread_.join();
}

std::uint32_t PeerWatchdog::watch(const Call& call, std::chrono::milliseconds timeout) {
  const std::scoped_lock lock(mutex_);
  waits_.push_back({call, timeout});
  return ++last_round_;
}

void PeerWatchdog::run() {
  pad_.enter();
  std::unique_lock lock(mutex_);
  entered_ = true;
  changed_.notify_all();
  while (!changed_.wait_for(lock, 10ms, [&] { return stopping_; })) {
    try {
      if (!pad_.has_failed()) poll();
    } catch (const std::exception& error) {
      pad_.fail(error);
    }
    if (pad_.has_failed()) release_waits();
  }
  pad_.leave();
}

void PeerWatchdog::poll() {
  const std::uint32_t round = load(pad_.signals(pad_.rank()).arrived);
  while (waits_.size() > last_round_ - round + std::size_t{1}) {
    waits_.pop_front();
    clock_.reset();
  }
  if (waits_.size() <= last_round_ - round) return;

  const auto& [call, timeout] = waits_.front();
  const auto is_late = [&](int peer) {
    return !has_reached(load(pad_.signals(peer).arrived), round);
  };
  std::optional<int> late;
  for (int peer = 0; peer < pad_.size(); ++peer) {
    if (!is_late(peer)) continue;
    if (!clock_) clock_.emplace();
    RankSignals& signals = pad_.signals(peer);
    const bool withdrawn =
        load(signals.withdrawn) != 0 && !has_reached(load(signals.queued), round);
    // It may have arrived just before it left.
    if (withdrawn || (!pad_.is_present(peer) && is_late(peer))) {
      throw CommunicationError(
          fmt::format("{} failed after {} ms: rank {} {}{}", describe(call),
                      clock_->waited().count(), pad_.in_group(peer),
                      withdrawn ? "has stopped at " : "has died, or destroyed its communicator",
                      withdrawn ? signals.withdrawal.data() : ""));
    }
    late = late.value_or(peer);
  }
  if (!late || !clock_) return;
  if (aborted_ && *aborted_) {
    throw CommunicationError(fmt::format("{} failed after {} ms: rank {} has aborted the group",
                                         describe(call), clock_->waited().count(),
                                         pad_.in_group(pad_.rank())));
  }
  if (clock_->waited() <= timeout) return;
  throw Timeout(
      fmt::format("{} timed out after {} ms: rank {} is stalled, or did not make this call",
                  describe(call), clock_->waited().count(), pad_.in_group(*late)));
}

// It is repeated at every poll, since arrivals that are still queued set the counters back.
void PeerWatchdog::release_waits() const {
  constexpr std::uint32_t kFarAhead = 1U << 30;
  for (int peer = 0; peer < pad_.size(); ++peer)
    store(pad_.signals(peer).arrived, last_round_ + kFarAhead);
}

}  // namespace fp8comm::detail::peer
