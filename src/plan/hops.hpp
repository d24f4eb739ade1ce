#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "src/plan/builder.hpp"
#include "src/plan/message_layout.hpp"

// How messages cross a link. A transport moves them into a buffer of the receiver's, while over
// peer memory the receiver reads them where the sender wrote them. Only this file knows that
// difference: planners write to a hop's outboxes, add its transfer, and read its inboxes.

namespace fp8comm::detail {

struct Hop {
  struct Sender {
    int rank = 0;
    /// What a kernel reports it as. One piece unpacks only senders whose labels are consecutive, so
    /// those of a relayed gather are the count of ranks plus a place in Hierarchy::by_aggregator().
    int label = 0;
  };

  /// Adds its transfers.
  void add_to(PlanBuilder& plan) const;

  /// Of a gather: calls `visit(part, label)` for each part, in the order of `senders`.
  template <class Visit>
  void each_part(const ChunkLayout& chunk, Visit visit) const {
    for (const Sender& sender : senders) {
      for (const Part& part : std::ranges::equal_range(chunk.parts, sender.rank, {}, &Part::rank))
        visit(part, sender.label);
    }
  }

  std::vector<Address> outboxes;  ///< By receiver. A gather has one for all.
  std::vector<Address> inboxes;   ///< By sender.
  Transfer transfer;
  Level level = Level::group;
  /// What follows it in a gather with levels: each rank passes on to its node what it has received.
  std::optional<Transfer> relay;
  std::optional<step::Copy> before_relay;
  /// Of a gather, in the order in which to read them. Over peer memory ranks differ in it, so that
  /// all do not read one GPU's memory at once.
  std::vector<Sender> senders;
  std::size_t outbox_bytes = 0;  ///< Of a gather's one, with its padding.
  std::size_t end = 0;           ///< Of what it uses of its buffer, on a transport.
};

/// Every rank's message goes to all, or only the root's. On a transport they lie at `buffer`, by
/// default in the workspace. A path with levels takes no root.
Hop gather_hop(PlanBuilder& plan, Path path, const ChunkLayout& chunk, const GatherSlots& slots,
               std::optional<int> root = {}, Address buffer = {Buffer::messages});

/// Copies the messages of a gather from one hop's inboxes to another's.
void copy_inboxes(PlanBuilder& plan, const ChunkLayout& chunk, const Hop& from, const Hop& to);

/// An exchange of `bytes` each way between the two ranks of a group, which lies from `start` of
/// Buffer::messages. It is an all-gather: NCCL's rings outrun its sends, and need no link.
Hop swap_hop(PlanBuilder& plan, std::size_t bytes, std::size_t start);

/// This rank sends `sent[r]` bytes to each other rank r, and receives `received[r]`. On a transport
/// the outboxes lie end to end from `start` of Buffer::messages, and the inboxes follow after at
/// least `room` bytes. Over peer memory all ranks of the node must send the same amount to any one.
Hop exchange_hop(PlanBuilder& plan, Link link, std::vector<std::size_t> sent,
                 std::vector<std::size_t> received, std::size_t start = 0, std::size_t room = 0);

}  // namespace fp8comm::detail
