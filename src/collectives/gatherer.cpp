#include "src/collectives/gatherer.hpp"

#include "kernels/kernels.hpp"
#include "src/collectives/moves.hpp"
#include "src/collectives/pipeline.hpp"

namespace fp8comm::detail {
namespace {

void use_table(Piece& piece, const Part& part, std::byte* table) {
  if (part.amax == kNoAmax) return;
  piece.amax = reinterpret_cast<std::uint32_t*>(table) + part.amax;
  piece.amax_strides = part.amax_strides;
}

void measure(Communicator::Impl& communicator, const Call& call, const GatherSteps& steps,
             const Round& round, std::span<const End> shards, std::byte* table) {
  std::vector<Piece> pieces;
  steps.add_measuring(pieces, round, shards, table);
  zero_bytes(table, round.table_bytes, call.stream);
  run_amax(std::move(pieces), call.stream);
  if (round.spans_ranks) communicator.take_maximum(call, table, round.table_bytes);
}

}  // namespace

void GatherSteps::add_measuring(std::vector<Piece>& pieces, const Round& round,
                                std::span<const End> shards, std::byte* table) const {
  for (const Part& part : round.measured) {
    if (part.rank != rank) continue;
    const Sharding& item = items[part.item];
    pieces.push_back(cast_at(in_shard(shards[part.item], item, part), item.recipe));
    use_table(pieces.back(), part, table);
  }
}

void GatherSteps::pack(const Slots& slots, std::span<const End> shards, std::byte* table,
                       const Drawer& drawer, Frame frame, Stream stream) const {
  std::byte* slot = slots.of(rank);
  std::vector<Piece> pieces;
  pieces.reserve(items.size());
  for (const Part& part : slots.chunk.parts) {
    if (part.rank != rank) continue;
    const Sharding& item = items[part.item];
    add_packing(pieces, item, in_shard(shards[part.item], item, part), part, slot, drawer, false);
    use_table(pieces.back(), part, table);
  }
  if (has_header) frame.header_slot = reinterpret_cast<Header*>(slot);
  frame.padding = slot + slots.chunk.bytes[rank];
  frame.padding_bytes = slots.of(rank + 1) - frame.padding;
  run_pack(std::move(pieces), frame, stream);
}

void GatherSteps::unpack(const Slots& slots, std::span<const End> wholes, const Frame& frame,
                         Stream stream) const {
  const Chunk& chunk = slots.chunk;
  std::vector<Piece> pieces;
  pieces.reserve(chunk.parts.size());
  for (const Part& part : chunk.parts) {
    const Sharding& item = items[part.item];
    add_unpacking(pieces, item, in_whole(wholes[part.item], item, part), part, slots.of(part.rank),
                  has_header);
  }
  for (int sender = 0; has_header && all_send && sender < std::ssize(chunk.bytes); ++sender) {
    if (chunk.bytes[sender] == sizeof(Header))
      pieces.push_back(header_check(slots.of(sender), sender));
  }
  run_unpack(std::move(pieces), frame, stream);
}

void run_gather(Communicator::Impl& communicator, Call call, const Gather& gather,
                const GatherPlan& plan, std::byte* workspace) {
  const int rank = communicator.transport().rank();
  const bool sends = gather.root.value_or(rank) == rank;
  const GatherSteps steps{gather.shardings, rank, gather.header.has_value(), !gather.root};
  const Frame frame = communicator.frame_for(call, gather.header);
  for (const Round& round : plan.rounds) {
    if (sends && round.table_bytes > 0)
      measure(communicator, call, steps, round, gather.shards, workspace);
    call.overlap = round.chunks.size() > 1;
    run_pipeline(round.chunks.size(), 2, [&](std::size_t number, int stage) {
      const Chunk& chunk = round.chunks[number];
      const GatherLayout layout(chunk, *communicator.options().chunk_bytes);
      const Slots slots{chunk, layout,
                        workspace + plan.table_bytes + number % 2 * plan.buffer_bytes};
      if (stage == 1) {
        if (gather.root != rank) steps.unpack(slots, gather.wholes, frame, call.stream);
        return Join{};
      }
      if (sends) {
        steps.pack(slots, gather.shards, workspace, {call.sequence, communicator.drawer()}, frame,
                   call.stream);
      }
      return gather.root ? communicator.broadcast_bytes(call, slots.of(*gather.root),
                                                        chunk.bytes[*gather.root], *gather.root)
                         : communicator.gather_slots(call, slots.buffer, layout);
    });
  }
}

}  // namespace fp8comm::detail
