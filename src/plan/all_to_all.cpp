#include <limits>
#include <numeric>

#include "src/plan/pieces.hpp"
#include "src/plan/planners.hpp"
#include "src/runtime/hash.hpp"

namespace fp8comm::detail {
namespace {

/// What this rank sends, or what it receives.
struct Direction {
  Direction(std::span<const TensorSpec> items, int ranks, std::size_t room, bool has_header)
      : chunks(lay_out_slices(items, ranks, room, has_header)), tags(ranks) {
    // A rank with nothing to move still takes part.
    if (chunks.empty()) chunks.emplace_back().bytes.resize(ranks);
    for (const TensorSpec& item : items) {
      for (int peer = 0; peer < ranks; ++peer) {
        tags[peer] = static_cast<std::uint32_t>(
            hash_of(tags[peer], item.bounds[peer + 1] - item.bounds[peer]));
      }
    }
  }

  std::vector<ChunkLayout> chunks;
  /// By peer: a hash of the lengths of its slices, which only that pair of ranks can compare.
  std::vector<std::uint32_t> tags;
};

}  // namespace

void plan_all_to_all(PlanBuilder& plan, const CallSpec& spec, bool has_equal_slices) {
  const int rank = plan.topology().rank;
  const int ranks = plan.topology().ranks();
  const bool has_header = spec.has_header();
  if (spec.items.size() == 1 && !has_header) {
    const TensorSpec& from = spec.items[0];
    const TensorSpec& to = spec.received[0];
    return plan.add(transfer::AllToAll{from.input.data, from.byte_offsets(size_of(from.dtype)),
                                       to.output.data, to.byte_offsets(size_of(to.dtype))});
  }

  // With unequal slices, no rank knows how many chunks the others would need.
  const std::size_t room = has_equal_slices ? plan.topology().chunk_bytes / ranks
                                            : std::numeric_limits<std::size_t>::max();
  const Direction sent(spec.items, ranks, room, has_header);
  const Direction received(spec.received, ranks, room, has_header);
  plan.set_agreed_chunks(sent.chunks.size());
  plan.begin_phase({Link::transport});
  for (std::size_t number = 0; number < sent.chunks.size(); ++number) {
    const ChunkLayout& out = sent.chunks[number];
    const ChunkLayout& in = received.chunks[number];
    plan.begin_chunk(number);
    // This rank's own slices are cast like the others, and lie behind them.
    const std::size_t bytes = std::reduce(out.bytes.begin(), out.bytes.end());
    Hop hop = exchange_hop(plan, Link::transport, out.bytes, in.bytes, 0, bytes);
    hop.outboxes[rank] = hop.inboxes[rank] = Address{Buffer::messages} + (bytes - out.bytes[rank]);

    PieceList packed(spec.items, has_header);
    for (const Part& part : out.parts) {
      const TensorSpec& item = spec.items[part.item];
      packed.pack(part, in_whole(item.input, item, part), hop.outboxes[part.rank],
                  sent.tags[part.rank]);
    }
    plan.add(step::Pack{packed.take()});
    plan.add(std::move(hop.transfer));

    PieceList unpacked(spec.received, has_header);
    for (const Part& part : in.parts) {
      const TensorSpec& item = spec.received[part.item];
      unpacked.unpack(part, in_whole(item.output, item, part), hop.inboxes[part.rank], part.rank,
                      received.tags[part.rank]);
    }
    plan.add(step::Unpack{unpacked.take()});
  }
  plan_empty_scales(plan, spec.received);
}

}  // namespace fp8comm::detail
