#include "src/collectives/gatherer.hpp"

#include "kernels/kernels.hpp"
#include "src/collectives/moves.hpp"
#include "src/collectives/pipeline.hpp"

namespace fp8comm::detail {
namespace {

class Gatherer {
 public:
  Gatherer(Communicator::Impl& communicator, const Call& call, const Gather& gather,
           const GatherPlan& plan, std::byte* workspace)
      : communicator_(communicator),
        call_(call),
        gather_(gather),
        plan_(plan),
        workspace_(workspace),
        rank_(communicator.transport().rank()),
        frame_(communicator.frame_for(call, gather.header)) {}

  void run(const Round& round) {
    measure(round);
    call_.overlap = round.chunks.size() > 1;
    run_pipeline(round.chunks.size(), 2, [&](std::size_t number, int stage) {
      const Chunk& chunk = round.chunks[number];
      const GatherLayout layout(chunk, *communicator_.options().chunk_bytes);
      std::byte* buffer = workspace_ + plan_.table_bytes + number % 2 * plan_.buffer_bytes;
      if (stage == 0) {
        if (gather_.root.value_or(rank_) == rank_) pack(chunk, layout, buffer);
        return move(chunk, layout, buffer);
      }
      if (gather_.root != rank_) unpack(chunk, layout, buffer);
      return Join{};
    });
  }

 private:
  [[nodiscard]] Place place_of(const Part& part) const {
    return in_shard(gather_.shards[part.item], gather_.shardings[part.item], part);
  }

  void use_table(Piece& piece, const Part& part) const {
    if (part.amax == kNoAmax) return;
    piece.amax = reinterpret_cast<std::uint32_t*>(workspace_) + part.amax;
    piece.amax_strides = part.amax_strides;
  }

  void measure(const Round& round) {
    if (round.table_bytes == 0 || gather_.root.value_or(rank_) != rank_) return;
    std::vector<Piece> pieces;
    for (const Part& part : round.measured) {
      if (part.rank != rank_) continue;
      pieces.push_back(cast_at(place_of(part), gather_.shardings[part.item].recipe));
      use_table(pieces.back(), part);
    }
    zero_bytes(workspace_, round.table_bytes, call_.stream);
    run_amax(std::move(pieces), call_.stream);
    // As integers, magnitudes keep their order, and a NaN wins.
    if (round.spans_ranks) communicator_.take_maximum(call_, workspace_, round.table_bytes);
  }

  void pack(const Chunk& chunk, const GatherLayout& layout, std::byte* buffer) const {
    std::byte* slot = buffer + layout.offsets[rank_];
    std::vector<Piece> pieces;
    for (const Part& part : chunk.parts) {
      if (part.rank != rank_) continue;
      add_packing(pieces, gather_.shardings[part.item], place_of(part), part, slot,
                  {call_.sequence, communicator_.drawer()}, false);
      use_table(pieces.back(), part);
    }
    Frame frame = frame_;
    if (gather_.header) frame.header_slot = reinterpret_cast<Header*>(slot);
    frame.padding = slot + chunk.bytes[rank_];
    frame.padding_bytes = buffer + layout.offsets[rank_ + 1] - frame.padding;
    run_pack(std::move(pieces), frame, call_.stream);
  }

  Join move(const Chunk& chunk, const GatherLayout& layout, std::byte* buffer) {
    if (!gather_.root) return communicator_.gather_slots(call_, buffer, layout);
    const int root = *gather_.root;
    return communicator_.broadcast_bytes(call_, buffer + layout.offsets[root], chunk.bytes[root],
                                         root);
  }

  void unpack(const Chunk& chunk, const GatherLayout& layout, std::byte* buffer) const {
    std::vector<Piece> pieces;
    pieces.reserve(chunk.parts.size());
    for (const Part& part : chunk.parts) {
      const Sharding& item = gather_.shardings[part.item];
      add_unpacking(pieces, item, in_whole(gather_.wholes[part.item], item, part), part,
                    buffer + layout.offsets[part.rank], gather_.header.has_value());
    }
    for (int rank = 0; gather_.header && !gather_.root && rank < std::ssize(chunk.bytes); ++rank) {
      if (chunk.bytes[rank] == sizeof(Header))
        pieces.push_back(header_check(buffer + layout.offsets[rank], rank));
    }
    run_unpack(std::move(pieces), frame_, call_.stream);
  }

  Communicator::Impl& communicator_;
  Call call_;
  const Gather& gather_;
  const GatherPlan& plan_;
  std::byte* workspace_;
  int rank_;
  Frame frame_;
};

}  // namespace

void run_gather(Communicator::Impl& communicator, const Call& call, const Gather& gather,
                const GatherPlan& plan, std::byte* workspace) {
  Gatherer gatherer(communicator, call, gather, plan, workspace);
  for (const Round& round : plan.rounds) gatherer.run(round);
}

}  // namespace fp8comm::detail
