#include "src/plan/hops.hpp"

#include <algorithm>

namespace fp8comm::detail {

Hop gather_hop(PlanBuilder& plan, Link link, const ChunkLayout& chunk, const GatherSlots& slots,
               std::optional<int> root, Address buffer) {
  const int rank = plan.topology().rank;
  Hop hop;
  if (link == Link::peer_memory) {
    for (std::uint32_t sender = 0; sender < chunk.bytes.size(); ++sender)
      hop.inboxes.push_back({Buffer::peer, sender});
    hop.outboxes = {{Buffer::own_peer}};
    hop.outbox_bytes = root.value_or(rank) == rank ? chunk.bytes[rank] : 0;
    hop.transfer = transfer::PeerExchange{hop.outbox_bytes};
    hop.first_sender = rank;
    return hop;
  }
  const std::vector<std::size_t>& offsets = slots.offsets;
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
      hop.inboxes.push_back({Buffer::peer, static_cast<std::uint32_t>(peer),
                             out[rank] - (peer < rank ? sent[peer] : 0)});
    }
    hop.transfer = transfer::PeerExchange{out.back()};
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
