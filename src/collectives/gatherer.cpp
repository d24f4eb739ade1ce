#include "src/collectives/gatherer.hpp"

#include "src/collectives/moves.hpp"
#include "src/collectives/pipeline.hpp"
#include "src/runtime/launch.hpp"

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

  /// Takes in `part` if it is the next. `whole` is its tensor, of elements of `dtype`.
  bool extend(std::vector<Piece>& pieces, const Part& part, std::span<std::byte* const> slots,
              const Index& whole, DType dtype) const {
    if (first_ == nullptr || part.item != first_->item || part.codes != first_->codes ||
        part.box.extent != first_->box.extent)
      return false;
    Piece& piece = pieces[piece_];
    const std::int64_t steps = piece.senders;
    if (part.rank != first_->rank + steps) return false;
    const Index strides = dense_strides(whole);
    const std::int64_t strided = storage_bytes(dtype, dot(part.box.origin, strides)) -
                                 storage_bytes(dtype, dot(first_->box.origin, strides));
    const std::int64_t message = reinterpret_cast<std::intptr_t>(slots[part.rank]) -
                                 reinterpret_cast<std::intptr_t>(slots[first_->rank]);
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

void GatherSteps::pack(const Chunk& chunk, std::span<std::byte> slot, std::span<const End> shards,
                       std::byte* table, const RngStream& rng, Frame frame, Stream stream) const {
  std::vector<Piece> pieces;
  pieces.reserve(items.size());
  for (const Part& part : chunk.parts) {
    if (part.rank != rank) continue;
    const Sharding& item = items[part.item];
    add_packing(pieces, item, in_shard(shards[part.item], item, part), part, slot.data(), rng,
                false);
    use_table(pieces.back(), part, table);
  }
  if (has_header) frame.header_slot = reinterpret_cast<Header*>(slot.data());
  frame.padding = slot.data() + chunk.bytes[rank];
  frame.padding_bytes = static_cast<std::int64_t>(slot.size() - chunk.bytes[rank]);
  run_pack(std::move(pieces), frame, stream);
}

void GatherSteps::unpack(const Chunk& chunk, std::span<std::byte* const> slots,
                         std::span<const End> wholes, const Frame& frame, Stream stream) const {
  std::vector<Piece> pieces;
  pieces.reserve(items.size());
  std::ptrdiff_t first_piece = 0;
  std::vector<Series> series;  // By a part's place in its slot.
  for (std::size_t i = 0, place = 0; i < chunk.parts.size(); ++i, ++place) {
    const Part& part = chunk.parts[i];
    const Sharding& item = items[part.item];
    const End& whole = wholes[part.item];
    if (i > 0 && chunk.parts[i - 1].rank != part.rank) place = 0;
    if (place == series.size()) series.emplace_back();
    if (staggered && part.rank == rank && place == 0) {
      std::ranges::fill(series, Series());
      first_piece = std::ssize(pieces);
    }

    if (series[place].extend(pieces, part, slots, item.whole, whole.dtype.value_or(item.dtype)))
      continue;
    // Scales that are delivered too are a piece of their own, and not every part has one.
    series[place] = whole.scale == nullptr ? Series(part, pieces.size()) : Series();
    add_unpacking(pieces, item, in_whole(whole, item, part), part, slots[part.rank], has_header);
  }
  for (int sender = 0; has_header && all_send && sender < std::ssize(chunk.bytes); ++sender) {
    if (chunk.bytes[sender] == sizeof(Header))
      pieces.push_back(header_check(slots[sender], sender));
  }
  std::ranges::rotate(pieces, pieces.begin() + first_piece);
  run_unpack(std::move(pieces), frame, stream);
}

Gatherer::Gatherer(Communicator::Impl& communicator, std::string_view operation, Stream stream,
                   const Gather& gather, GatherPlan plan)
    : communicator_(communicator),
      gather_(gather),
      plan_(std::move(plan)),
      link_(gather.header ? communicator.link_for(operation, stream, plan_.slot_bytes) : nullptr) {}

void Gatherer::run(Call call, std::byte* workspace) const {
  const int rank = communicator_.transport().rank();
  const std::optional<int> root = gather_.root;
  const bool sends = root.value_or(rank) == rank;
  const GatherSteps steps{gather_.shardings, rank, gather_.header.has_value(), !root,
                          link_ != nullptr};
  const RngKey key = Communicator::Impl::rng_key_for(call, gather_.shardings);
  Frame frame = communicator_.frame_for(call, gather_.header);
  frame.device_rng_offset = key.on_device.get();
  std::size_t packed = 0;  // Chunks are packed in order, and unpacked in order.
  std::size_t unpacked = 0;
  const auto pack = [&](const Chunk& chunk, std::span<std::byte> slot) {
    if (!sends) return;
    steps.pack(chunk, slot, gather_.shards, workspace, {key.value, communicator_.rng_rank()},
               of_chunk(frame, packed++), call.stream);
  };
  const auto unpack = [&](const Chunk& chunk, std::span<std::byte* const> slots) {
    if (root == rank) return;
    steps.unpack(chunk, slots, gather_.wholes, of_chunk(frame, unpacked++), call.stream);
  };
  const auto by_peers = [&](const Chunk& chunk) {
    const std::size_t bytes = sends ? chunk.bytes[rank] : 0;
    pack(chunk, {communicator_.begin_round(call, *link_, bytes), bytes});
    unpack(chunk, communicator_.meet(call, *link_, bytes));
  };
  const auto by_transport = [&](const Chunk& chunk, std::byte* buffer, int stage) {
    const GatherLayout layout(chunk, *communicator_.options().chunk_bytes);
    if (stage == 1) {
      unpack(chunk, layout.slots(buffer));
      return Join{};
    }
    pack(chunk, layout.slot(buffer, rank));
    return root ? communicator_.broadcast_bytes(call, layout.slot(buffer, *root).data(),
                                                chunk.bytes[*root], *root)
                : communicator_.gather_slots(call, buffer, layout);
  };

  for (const Round& round : plan_.rounds) {
    if (sends && round.table_bytes > 0)
      measure(communicator_, call, steps, round, gather_.shards, workspace);
    if (link_ != nullptr) {
      std::ranges::for_each(round.chunks, by_peers);
      continue;
    }
    call.overlap = round.chunks.size() > 1;
    run_pipeline(round.chunks.size(), 2, [&](std::size_t number, int stage) {
      return by_transport(round.chunks[number],
                          workspace + plan_.table_bytes + number % 2 * plan_.buffer_bytes, stage);
    });
  }
  if (link_ == nullptr) return;
  link_->poison_on_failure(
      root == rank ? std::vector<OutputRegion>() : regions_of(gather_.wholes, gather_.shardings),
      call.stream);
}

}  // namespace fp8comm::detail
