#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "fp8comm/error.hpp"
#include "fp8comm/stream.hpp"

// A call as the transports see it, and the errors that they share.

namespace fp8comm::detail {

/// Which link carries a transfer: the group's own, that of the node, or one of two among the nodes.
/// On two levels gathers have their own, so that an all-reduce's halves hide each other's latency.
enum class Level : std::uint8_t { group, node, network, network_gathers };
constexpr std::size_t kLevels = 4;

/// The library call on whose behalf a transfer runs.
struct Call {
  std::string_view operation;  ///< It views a string literal.
  /// Counts the group's collectives from 1. It is zero for creation, sends and receives.
  std::uint64_t sequence = 0;
  Stream stream;
  /// More work will be queued on the stream before the transfer is joined, and may run beside it.
  bool overlap = false;
  Level level = Level::group;
};

/// Set, from any thread, once the owner of a transport has aborted it.
using AbortFlag = std::shared_ptr<const std::atomic<bool>>;

/// Keeps a caller's own sends from matching the transfers of a collective.
inline int channel_of(const Call& call) { return call.sequence == 0 ? 0 : 1; }

/// Such as "all_gather #12", to begin an error with.
std::string describe(const Call& call);

/// The error for a call that has waited in vain.
Timeout timed_out(const Call& call, std::chrono::milliseconds waited);

/// Call it in a catch block. It returns the current exception, with the time waited added to the
/// message if that is a plain CommunicationError.
std::exception_ptr after_waiting(std::chrono::milliseconds waited);

CommunicationError has_gone(const Call& call, int rank);
Mismatch wrong_size(const Call& call, int sender, std::size_t sent, int receiver,
                    std::size_t expected);

/// Whether any communicator of this process has failed other than by a mismatch.
std::atomic<bool>& may_have_lost_a_rank();

}  // namespace fp8comm::detail
