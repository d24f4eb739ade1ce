#include "src/plan/hops.hpp"

#include <algorithm>

namespace fp8comm::detail {
namespace {

/// A slot crosses the network once for each node, to its aggregator there. The slots that one rank
/// aggregates lie end to end, as a block, which it then sends to the rest of its node.
Hop relayed_hop(PlanBuilder& plan, Link link, const ChunkLayout& chunk, Address buffer) {
  const Hierarchy& hierarchy = plan.hierarchy();
  const int rank = plan.topology().rank;
  const std::vector<int>& node = hierarchy.node_of(rank);
  Hop hop{.level = Level::network_gathers, .outbox_bytes = chunk.bytes[rank]};
  hop.inboxes.resize(chunk.bytes.size());
  std::vector<transfer::Sends::Message> blocks(node.size());
  transfer::Sends across;
  auto label = static_cast<int>(chunk.bytes.size());
  for (const int owner : hierarchy.by_aggregator(rank)) {
    const int aggregator = hierarchy.aggregator(node, owner);
    const std::uint32_t place = hierarchy.place_of(aggregator);
    const std::size_t bytes = chunk.bytes[owner];
    const Address slot = buffer + std::exchange(hop.end, hop.end + bytes);
    auto& block = blocks[place];
    if (!block.data) block = {slot, 0, aggregator};
    hop.inboxes[owner] =
        link == Link::peer_memory ? Address{Buffer::peer, place, block.bytes} : slot;
    block.bytes += bytes;
    hop.senders.push_back({owner, label++});
    if (owner == rank) hop.outboxes = {slot};
    if (owner != rank && aggregator == rank && bytes > 0)
      across.receives.push_back({slot, bytes, owner});
  }
  for (const std::vector<int>& other : hierarchy.nodes()) {
    if (&other != &node && hop.outbox_bytes > 0)
      across.sends.push_back(
          {hop.outboxes[0], hop.outbox_bytes, hierarchy.aggregator(other, rank)});
  }
  hop.transfer = std::move(across);
  if (buffer.buffer == Buffer::messages) plan.reserve(Buffer::messages, hop.end);

  const auto& own = blocks[hierarchy.place_of(rank)];
  if (link == Link::peer_memory) {
    hop.before_relay = step::Copy{{Buffer::own_peer}, own.data, own.bytes};
    hop.relay = transfer::PeerExchange{own.bytes, true};
    std::ranges::rotate(hop.senders, std::ranges::find(hop.senders, rank, [&](Hop::Sender sender) {
                          return hierarchy.aggregator(node, sender.rank);
                        }));
    return hop;
  }
  transfer::Sends within{.relays = true};
  for (const auto& block : blocks) {
    if (block.peer == rank) continue;
    if (own.bytes > 0) within.sends.push_back({own.data, own.bytes, block.peer});
    if (block.bytes > 0) within.receives.push_back(block);
  }
  hop.relay = std::move(within);
  return hop;
}

}  // namespace

void Hop::add_to(PlanBuilder& plan) const {
  plan.add(transfer, level);
  if (before_relay) plan.add(*before_relay);
  if (relay) plan.add(*relay, Level::node);
}

Hop gather_hop(PlanBuilder& plan, Path path, const ChunkLayout& chunk, const GatherSlots& slots,
               std::optional<int> root, Address buffer) {
  if (path.has_levels) return relayed_hop(plan, path.link, chunk, buffer);
  const int rank = plan.topology().rank;
  Hop hop;
  for (int sender = 0; sender < plan.topology().ranks(); ++sender)
    hop.senders.push_back({sender, sender});
  if (path.link == Link::peer_memory) {
    for (std::uint32_t sender = 0; sender < chunk.bytes.size(); ++sender)
      hop.inboxes.push_back({Buffer::peer, sender});
    hop.outboxes = {{Buffer::own_peer}};
    hop.outbox_bytes = root.value_or(rank) == rank ? chunk.bytes[rank] : 0;
    hop.transfer = transfer::PeerExchange{hop.outbox_bytes};
    std::ranges::rotate(hop.senders, hop.senders.begin() + rank);
    return hop;
  }
  const std::vector<std::size_t>& offsets = slots.offsets;
  hop.end = offsets.back();
  if (buffer.buffer == Buffer::messages) plan.reserve(Buffer::messages, offsets.back());
  for (std::size_t sender = 0; sender < chunk.bytes.size(); ++sender)
    hop.inboxes.push_back(buffer + offsets[sender]);
  hop.outboxes = {hop.inboxes[rank]};
  hop.outbox_bytes = offsets[rank + 1] - offsets[rank];
  if (root) {
    hop.transfer = transfer::Broadcast{hop.inboxes[*root], chunk.bytes[*root], *root};
  } else if (slots.even) {
    hop.transfer = transfer::AllGather{hop.inboxes[rank], buffer, hop.outbox_bytes};
  } else {
    hop.transfer = transfer::UnevenGather{buffer, offsets};
  }
  return hop;
}

void copy_inboxes(PlanBuilder& plan, const ChunkLayout& chunk, const Hop& from, const Hop& to) {
  std::vector<step::Copy> copies;
  for (const Hop::Sender& sender : from.senders) {
    const Address source = from.inboxes[sender.rank];
    // The slots in one rank's buffer lie end to end in both hops.
    if (copies.empty() || !source.is_in_buffer_of(copies.back().from))
      copies.push_back({to.inboxes[sender.rank], source});
    copies.back().bytes += chunk.bytes[sender.rank];
  }
  for (const step::Copy& copy : copies) plan.add(copy);
}

Hop swap_hop(PlanBuilder& plan, std::size_t bytes, std::size_t start) {
  const Address first = plan.reserve(Buffer::messages, start + 2 * bytes) + start;
  const Address own = first + plan.topology().rank * bytes;
  return {.outboxes = {own, own},
          .inboxes = {first, first + bytes},
          .transfer = transfer::AllGather{own, first, bytes}};
}

Hop exchange_hop(PlanBuilder& plan, Link link, std::vector<std::size_t> sent,
                 std::vector<std::size_t> received, std::size_t start, std::size_t room) {
  const int rank = plan.topology().rank;
  sent[rank] = received[rank] = 0;
  std::vector<std::size_t> out = offsets_of(sent);
  Hop hop;
  if (link == Link::peer_memory) {
    for (int peer = 0; peer < std::ssize(sent); ++peer) {
      hop.outboxes.push_back(Address{Buffer::own_peer} + out[peer]);
      // A rank's buffer holds a message for every rank but itself.
      hop.inboxes.push_back({Buffer::peer, plan.hierarchy().place_of(peer),
                             out[rank] - (peer < rank ? sent[peer] : 0)});
    }
    hop.transfer = transfer::PeerExchange{out.back()};
    hop.end = start + room;
    return hop;
  }
  std::vector<std::size_t> in = offsets_of(received);
  const Address send = Address{Buffer::messages} + start;
  const Address receive = send + std::max(out.back(), room);
  for (std::size_t peer = 0; peer < sent.size(); ++peer) {
    hop.outboxes.push_back(send + out[peer]);
    hop.inboxes.push_back(receive + in[peer]);
  }
  hop.end = receive.offset + in.back();
  plan.reserve(Buffer::messages, hop.end);
  hop.transfer = transfer::AllToAll{send, std::move(out), receive, std::move(in)};
  return hop;
}

}  // namespace fp8comm::detail
