#include "src/transport/nccl_subgroups.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/layout.hpp"

namespace fp8comm::detail {
namespace {

/// So many fill NVLink, or a network card.
constexpr std::size_t kAmpleChannels = 16;
constexpr std::size_t kMostChannels = 32;
/// What 1 GiB leaves beside the two links among nodes, whose channels take 4 MiB for all peers.
constexpr std::size_t kNodeConnections = (1024 - 2 * kAmpleChannels * 4) / 12;
constexpr std::size_t kBlocks = kMostSubgroups + 1;
/// NCCL copies more slowly from any other boundary.
constexpr std::size_t kCutAlignment = 16;

/// NCCL would round any other count up to a power of two.
std::size_t channels_within(std::size_t connections, std::size_t peers) {
  return std::bit_floor(std::clamp<std::size_t>(connections / peers, 1, kMostChannels));
}

// Left to itself, NCCL gives the sends to a peer on the network one or two channels.
NcclChannels asking_for(std::size_t most, std::size_t peers) {
  const std::size_t per_net_peer =
      std::clamp<std::size_t>(channels_within(kMostChannels, peers), 2, kAmpleChannels);
  return {static_cast<int>(std::min(most, kAmpleChannels)), static_cast<int>(most),
          static_cast<int>(per_net_peer)};
}

std::vector<PeerBuffer> share_of(std::span<const NcclSubgroup> subgroups, std::size_t index,
                                 std::span<const PeerBuffer> messages) {
  std::vector<PeerBuffer> share;
  for (const auto [data, bytes, peer] : messages) {
    const auto has_peer = [wanted = peer](const NcclSubgroup& subgroup) {
      return std::ranges::binary_search(subgroup.ranks.peers, wanted);
    };
    if (!has_peer(subgroups[index])) continue;
    const bool is_cut = std::ranges::all_of(subgroups, has_peer);
    const std::size_t step =
        is_cut ? round_up(ceil_div(bytes, subgroups.size()), kCutAlignment) : bytes;
    const std::size_t start = is_cut ? index * step : 0;
    if (start < bytes) share.push_back({data + start, std::min(step, bytes - start), peer});
  }
  return share;
}

}  // namespace

std::vector<NcclSubgroup> nccl_subgroups(Level level, const LinkRanks& link, int rank) {
  if (link.peers.empty()) return {};
  const std::size_t size = link.members.size();
  if (level != Level::node) return {{link, asking_for(kAmpleChannels, size - 1)}};

  const std::size_t undivided = channels_within(kNodeConnections, size - 1);
  const std::size_t most_peers = 2 * ceil_div(size, kBlocks) - 1;
  const std::size_t connections = kNodeConnections / kMostSubgroups;
  const std::size_t divided = channels_within(connections, most_peers);
  if (undivided >= std::min(kAmpleChannels, kMostSubgroups * divided) || most_peers > connections)
    return {{link, asking_for(undivided, size - 1)}};

  const auto block_of = [&](int member) { return link.place_of(member) * kBlocks / size; };
  std::vector<NcclSubgroup> subgroups;
  for (std::size_t pairing = 1; pairing < kBlocks; ++pairing) {
    LinkRanks ranks;
    for (const int member : link.members) {
      const std::size_t difference = block_of(member) ^ block_of(rank);
      if (difference != 0 && difference != pairing) continue;
      ranks.members.push_back(member);
      if (member != rank) ranks.peers.push_back(member);
    }
    subgroups.push_back({std::move(ranks), asking_for(divided, most_peers)});
  }
  return subgroups;
}

Join transfer_by_subgroups(std::span<const NcclSubgroup> subgroups, const Call& call,
                           std::span<const PeerBuffer> sends, std::span<const PeerBuffer> receives,
                           const SubgroupTransfer& transfer) {
  if (sends.empty() && receives.empty()) return {};
  if (subgroups.size() == 1) return transfer(0, call, sends, receives);
  Call side_by_side = call;
  side_by_side.overlap = true;
  std::vector<Join> joins;
  for (std::size_t index = 0; index < subgroups.size(); ++index) {
    const std::vector<PeerBuffer> sent = share_of(subgroups, index, sends);
    const std::vector<PeerBuffer> received = share_of(subgroups, index, receives);
    if (!sent.empty() || !received.empty())
      joins.push_back(transfer(index, side_by_side, sent, received));
  }
  Join all = [joins = std::move(joins)] { std::ranges::for_each(joins, wait_for); };
  if (call.overlap) return all;
  all();
  return {};
}

}  // namespace fp8comm::detail
