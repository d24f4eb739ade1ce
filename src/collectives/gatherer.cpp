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

/// Parts of neighbouring ranks that one piece serves, so that a launch's list of pieces does not
/// grow with the count of ranks.
class Series {
 public:
  Series() = default;
  Series(const Part& first, std::size_t piece) : first_(&first), piece_(piece) {}

  /// Takes in `part` if it is the next. `whole` is its tensor, of elements of `width` bytes.
  bool extend(std::vector<Piece>& pieces, const Part& part, const Slots& slots, const Index& whole,
              std::int64_t width) const {
    if (first_ == nullptr || part.item != first_->item || part.codes != first_->codes ||
        part.box.extent != first_->box.extent)
      return false;
    Piece& piece = pieces[piece_];
    const std::int64_t steps = piece.senders;
    if (part.rank != first_->rank + steps) return false;
    const Index strides = dense_strides(whole);
    const std::int64_t strided =
        (dot(part.box.origin, strides) - dot(first_->box.origin, strides)) * width;
    const std::int64_t message = slots.of(part.rank) - slots.of(first_->rank);
    if (steps == 1) {
      piece.strided_step = strided;
      piece.message_step = message;
    }
    if (strided != steps * piece.strided_step || message != steps * piece.message_step)
      return false;
    ++piece.senders;
    return true;
  }

 private:
  const Part* first_ = nullptr;
  std::size_t piece_ = 0;
};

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
  pieces.reserve(items.size());
  std::vector<Series> series;  // By a part's place in its slot.
  for (std::size_t i = 0, place = 0; i < chunk.parts.size(); ++i, ++place) {
    const Part& part = chunk.parts[i];
    const Sharding& item = items[part.item];
    const End& whole = wholes[part.item];
    if (i > 0 && chunk.parts[i - 1].rank != part.rank) place = 0;
    if (place == series.size()) series.emplace_back();
    const auto width = static_cast<std::int64_t>(size_of(whole.dtype.value_or(item.dtype)));
    if (series[place].extend(pieces, part, slots, item.whole, width)) continue;
    // Scales that are delivered too are a piece of their own, and not every part has one.
    series[place] = whole.scale == nullptr ? Series(part, pieces.size()) : Series();
    add_unpacking(pieces, item, in_whole(whole, item, part), part, slots.of(part.rank), has_header);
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
