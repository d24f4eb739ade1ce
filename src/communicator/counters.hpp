#pragma once

#include <algorithm>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "fp8comm/communicator.hpp"
#include "src/plan/plan.hpp"

namespace fp8comm::detail {

/// A communicator's Stats. Safe from any thread. A group of one rank counts nothing.
class Counters {
 public:
  Counters(std::span<const std::uint64_t> nodes, int rank)
      : others_(nodes.size() - 1), remote_(nodes.size() - std::ranges::count(nodes, nodes[rank])) {}

  void add_transfer(Link link, const Traffic& traffic) {
    update([&](Stats& stats) {
      ++stats.collectives;
      stats.peer_collectives += link == Link::peer_memory ? 1 : 0;
      stats.wire_bytes += traffic.wire_bytes;
      stats.internode_bytes += traffic.internode_bytes;
    });
  }

  void add_original(std::size_t bytes) {
    update([&](Stats& stats) { stats.original_bytes += bytes; });
  }

  void add_fallbacks(std::string_view reason, std::size_t tensors) {
    if (tensors > 0) update([&](Stats& stats) { stats.fallbacks[std::string(reason)] += tensors; });
  }

  /// A collective that the caller made unquantized and by other means, so that the totals still
  /// tell what was saved. It has `bytes` for each other rank: the same ones, unless it `scatters`.
  void add_unquantized(std::size_t bytes, bool scatters) {
    const Traffic traffic = scatters ? Traffic{others_ * bytes, remote_ * bytes}
                                     : Traffic{bytes, remote_ > 0 ? bytes : 0};
    add_transfer(Link::transport, traffic);
    add_original(traffic.wire_bytes);
  }

  [[nodiscard]] Stats stats() const {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

 private:
  template <class Change>
  void update(Change change) {
    const std::scoped_lock lock(mutex_);
    if (others_ > 0) change(stats_);
  }

  std::size_t others_;
  std::size_t remote_;  ///< The ranks on other nodes.
  mutable std::mutex mutex_;
  Stats stats_;
};

}  // namespace fp8comm::detail
