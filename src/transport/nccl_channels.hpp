#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "src/transport/call.hpp"

namespace fp8comm::detail {

/// What a link asks of NCCL. A channel is one thread block, with its own buffers and connections.
struct NcclChannels {
  int least;         ///< ncclConfig_t::minCTAs
  int most;          ///< ncclConfig_t::maxCTAs
  int per_net_peer;  ///< ncclConfig_t::nChannelsPerNetPeer
};

/// Left to itself, NCCL gives the sends to a peer on the network one or two channels, each with a
/// quarter of a ring's buffer, and connects each peer within a node on all of up to 32.
inline NcclChannels nccl_channels(Level level, std::size_t members) {
  constexpr std::size_t kUsual = 16;
  constexpr std::size_t kMost = 32;
  // Within a node a channel takes 12 MiB for each peer. On the network it takes 4 MiB for them all.
  // A node of eight needs 16 channels to fill NVLink.
  constexpr std::size_t kNodeConnections = kUsual * 7;
  const auto per_peer = [&](std::size_t connections, std::size_t low, std::size_t high) {
    return static_cast<int>(std::bit_floor(std::clamp(connections / (members - 1), low, high)));
  };
  const int most = level == Level::node ? per_peer(kNodeConnections, 1, kMost) : int{kUsual};
  return {std::min(most, int{kUsual}), most, per_peer(kMost, 2, kUsual)};
}

}  // namespace fp8comm::detail
