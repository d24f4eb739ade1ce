#pragma once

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
  std::vector<Address> outboxes;  ///< By receiver. A gather has one for all.
  std::vector<Address> inboxes;   ///< By sender.
  Transfer transfer;
  /// The sender to read first. Over peer memory ranks differ in it, so that all do not read one
  /// GPU's memory at once.
  int first_sender = 0;
  std::size_t outbox_bytes = 0;  ///< Of a gather's one, with its padding.
  std::size_t end = 0;           ///< Of what it uses of Buffer::messages.
};

/// Every rank's message goes to all, or only the root's. On a transport they lie at `buffer`, by
/// default in the workspace.
Hop gather_hop(PlanBuilder& plan, Link link, const ChunkLayout& chunk, const GatherSlots& slots,
               std::optional<int> root = {}, Address buffer = {Buffer::messages});

/// This rank sends `sent[r]` bytes to each other rank r, and receives `received[r]`. On a transport
/// the outboxes lie end to end from `start` of Buffer::messages, and the inboxes follow after at
/// least `room` bytes. Over peer memory all ranks must send the same amount to any one rank.
Hop exchange_hop(PlanBuilder& plan, Link link, std::vector<std::size_t> sent,
                 std::vector<std::size_t> received, std::size_t start = 0, std::size_t room = 0);

}  // namespace fp8comm::detail
