#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "src/transport/transport.hpp"

// The NCCL communicators that make up a link. Within a node, NCCL connects each peer on every
// channel of a communicator, at 12 MiB a connection, and eight GPUs cannot fill NVLink in 1 GiB
// that way. So a large node is cut into four blocks of ranks. Each block forms a subgroup with each
// of the other three, and a rank's three subgroups send at once, on a few channels each.

namespace fp8comm::detail {

constexpr std::size_t kMostSubgroups = 3;

/// What a communicator asks of NCCL. A channel is one thread block, with its own connections.
struct NcclChannels {
  int least;         ///< ncclConfig_t::minCTAs
  int most;          ///< ncclConfig_t::maxCTAs
  int per_net_peer;  ///< ncclConfig_t::nChannelsPerNetPeer
};

struct NcclSubgroup {
  LinkRanks ranks;
  NcclChannels channels;
};

/// Those that `rank` is in: none if it has no peers, and mostly one, which is the whole link. A
/// subgroup has the same place in the lists of all its members.
std::vector<NcclSubgroup> nccl_subgroups(Level level, const LinkRanks& link, int rank);

/// Like Transport::transfer(), on the subgroup at `index`. The two lists are never both empty.
using SubgroupTransfer =
    std::function<Join(std::size_t index, const Call& call, std::span<const PeerBuffer> sends,
                       std::span<const PeerBuffer> receives)>;

/// Hands each message to its peer's subgroup. One to a peer that is in them all is cut evenly.
[[nodiscard]] Join transfer_by_subgroups(std::span<const NcclSubgroup> subgroups, const Call& call,
                                         std::span<const PeerBuffer> sends,
                                         std::span<const PeerBuffer> receives,
                                         const SubgroupTransfer& transfer);

}  // namespace fp8comm::detail
