// For each chunk, a rank sends each slice to its aggregator on this node, forwards the node's sums
// to their owners on other nodes, sums its own slice, and in an all-reduce gathers all results.

#include <algorithm>
#include <bit>
#include <cmath>

#include "src/plan/hierarchy.hpp"
#include "src/plan/pieces.hpp"
#include "src/plan/planners.hpp"

namespace fp8comm::detail {
namespace {

using PlannedSum = step::Reduce::Output;

/// Sets the messages of an all-reduce's gather apart from those that lay in its buffer before.
constexpr std::uint32_t kGatherTag = 1;

// The roundings after the sender's own, each of which has its own random numbers.
constexpr std::uint32_t kOfNodeSum = 1;
constexpr std::uint32_t kOfResult = 2;

/// An all-reduce quantizes its sums again, and an Inf would turn a whole scale group into NaN. So
/// an overflow travels as a multiple of the power of two above the output's range: a code's exact
/// value, and further out than any rounding takes a result that fits. That is 1.75 times the power,
/// or 3 times in a format with a single mantissa bit.
void mark_overflows(PlannedSum& sum) {
  Piece& result = sum.result.piece;
  const bool is_coarse = format_row(result.format).mantissa < 2;
  result.headroom = result.restored = is_coarse ? 2 : 1;
  sum.sources.largest /= result.headroom_factor();
  sum.sources.overflow_mark =
      std::ldexp(is_coarse ? 3.0F : 1.75F, std::ilogb(sum.sources.largest) + 1);
}

class ChunkPlanner {
 public:
  ChunkPlanner(PlanBuilder& plan, std::span<const TensorSpec> items, const ReduceRule& rule,
               const Hierarchy& hierarchy, Path path, const ChunkLayout& chunk)
      : plan_(plan),
        items_(items),
        rule_(rule),
        hierarchy_(hierarchy),
        path_(path),
        chunk_(chunk),
        slots_(chunk, plan.topology().chunk_bytes),
        rank_(plan.topology().rank),
        ranks_(plan.topology().ranks()),
        shares_(rule.shares_results && ranks_ > 1),
        node_headroom_(static_cast<std::uint8_t>(std::bit_width(static_cast<unsigned>(ranks_)))),
        slot_offsets_(ranks_) {}

  void plan() {
    Hop local = send_to_aggregators();
    const Hop remote = has_two_levels() ? forward_to_owners(local) : Hop{};
    step::Reduce sums{.op = rule_.op, .divisor = rule_.divisor, .accumulates = rule_.accumulates};
    for (const std::vector<int>& node : hierarchy_.nodes()) {
      const int sender = hierarchy_.aggregator(node, rank_);
      if (sender == rank_) {
        add_node_inputs(sums, local, slot_offsets_[rank_]);
      } else {
        sums.inputs.push_back({{nullptr, static_cast<std::uint32_t>(sender), true, node_headroom_},
                               remote.inboxes[sender]});
      }
    }
    shares_ ? sum_and_gather(std::move(sums)) : sum_into_outputs(std::move(sums));
  }

 private:
  [[nodiscard]] bool has_two_levels() const { return hierarchy_.has_two_levels(); }
  [[nodiscard]] int aggregator(int owner) const {
    return hierarchy_.aggregator(hierarchy_.node_of(rank_), owner);
  }

  /// A message to an aggregator holds the slots of all owners that it serves.
  Hop send_to_aggregators() {
    std::vector<std::size_t> sent(ranks_);
    for (int owner = 0; owner < ranks_; ++owner)
      slot_offsets_[owner] =
          std::exchange(sent[aggregator(owner)], sent[aggregator(owner)] + chunk_.bytes[owner]);
    std::vector<std::size_t> received(ranks_);
    for (const int peer : hierarchy_.node_of(rank_)) received[peer] = sent[rank_];
    // The gather of an all-reduce reuses the outboxes, whose messages have long been sent by then.
    const std::size_t room = shares_ ? slots_.offsets.back() : 0;
    const bool swaps =
        ranks_ == 2 && sent[0] == sent[1] && rule_.has_header && path_.link == Link::transport;
    Hop hop = swaps
                  ? swap_hop(plan_, sent[0], room)
                  : exchange_hop(plan_, path_.link, std::move(sent), std::move(received), 0, room);

    // In the order of memory, in which alike parts lie at equal steps.
    std::vector<const Part*> parts;
    for (const Part& part : chunk_.parts) {
      if (aggregator(part.rank) != rank_) parts.push_back(&part);
    }
    std::ranges::stable_sort(parts, {}, [&](const Part* part) { return aggregator(part->rank); });
    PieceList pieces(items_, rule_.has_header);
    for (const Part* part : parts) {
      const TensorSpec& item = items_[part->item];
      pieces.pack(*part, in_whole(item.input, item, *part),
                  hop.outboxes[aggregator(part->rank)] + slot_offsets_[part->rank]);
    }
    plan_.add(step::Pack{pieces.take()});
    plan_.add(std::move(hop.transfer), swaps ? Level::group : hierarchy_.first_level());
    return hop;
  }

  Hop forward_to_owners(Hop& local) {
    std::vector<std::size_t> sent(ranks_);
    std::vector<std::size_t> received(ranks_);
    for (int owner = 0; owner < ranks_; ++owner)
      sent[owner] = aggregator(owner) == rank_ ? chunk_.forwarded_bytes[owner] : 0;
    for (const std::vector<int>& node : hierarchy_.nodes())
      received[hierarchy_.aggregator(node, rank_)] = chunk_.forwarded_bytes[rank_];
    Hop hop = exchange_hop(plan_, Link::transport, std::move(sent), std::move(received), local.end);

    step::Reduce sums{.op = rule_.op};
    add_node_inputs(sums, local, 0);
    for (const Part& part : chunk_.parts) {
      if (aggregator(part.rank) != rank_ || part.rank == rank_) continue;
      PlannedSum& sum = sums.outputs.emplace_back(sum_of(part, slot_offsets_[part.rank]));
      Piece& result = sum.result.piece;
      // The owner undoes it, since a scale that did could overflow.
      result.headroom = node_headroom_;
      if (!result.has_scales()) result.element = result.wire = Element::f32;
      write_to_slot(sum, part, hop.outboxes[part.rank] + part.forwarded_offset, kOfNodeSum);
    }
    add_sums(std::move(sums));
    if (path_.link == Link::peer_memory) leave_peers(local, hop.end);
    plan_.add(std::move(hop.transfer), Level::network);
    return hop;
  }

  /// The next chunks reuse peer memory before this one's last sum, so what that sum needs is copied
  /// to `start`. If a rank was lost, the copies and the node's sums lose their headers.
  void leave_peers(Hop& local, std::size_t start) {
    const std::size_t slot_offset = std::exchange(slot_offsets_[rank_], 0);
    Address next = Address{Buffer::messages} + start;
    for (const int peer : hierarchy_.node_of(rank_)) {
      if (peer == rank_) continue;
      plan_.add(step::Copy{next, local.inboxes[peer] + slot_offset, chunk_.bytes[rank_]});
      local.inboxes[peer] = std::exchange(next, next + chunk_.bytes[rank_]);
    }
    plan_.reserve(Buffer::messages, next.offset);
    plan_.release_peers({{Address{Buffer::messages} + local.end, next.offset - local.end}});
  }

  void sum_into_outputs(step::Reduce sums) {
    for (const Part& part : chunk_.parts) {
      if (part.rank != rank_) continue;
      const TensorSpec& item = items_[part.item];
      PlannedPiece& result = sums.outputs.emplace_back(own_sum_of(part)).result;
      result.strided = address_of(in_shard(item.output, item, part));
      result.piece.element = element_of(*item.output.dtype);
    }
    add_sums(std::move(sums));
  }

  void sum_and_gather(step::Reduce sums) {
    Hop hop = gather_hop(plan_, path_, chunk_, slots_);
    const Address slot = hop.outboxes.front();
    for (const Part& part : chunk_.parts) {
      if (part.rank != rank_) continue;
      PlannedSum& sum = sums.outputs.emplace_back(own_sum_of(part));
      if (sum.result.piece.has_scales()) mark_overflows(sum);
      sum.result.piece.header_tag = kGatherTag;
      write_to_slot(sum, part, slot, kOfResult);
    }
    // Only the kernels that quantize write the padding among their parts.
    const std::size_t written = rule_.has_header ? chunk_.bytes[rank_] : 0;
    plan_.add(step::Fill{slot + written, hop.outbox_bytes - written});
    add_sums(std::move(sums));
    hop.add_to(plan_);

    PieceList pieces(items_, rule_.has_header);
    hop.each_part(chunk_, [&](const Part& part, int sender) {
      const TensorSpec& item = items_[part.item];
      pieces.unpack(part, in_whole(item.output, item, part), hop.inboxes[part.rank], sender,
                    kGatherTag);
    });
    step::Unpack unpack{pieces.take()};
    for (PlannedPiece& planned : unpack.pieces) planned.piece.overflows = true;
    plan_.add(std::move(unpack));
  }

  /// The contributions of this node's ranks. This rank's own is read unquantized, from its input.
  void add_node_inputs(step::Reduce& sums, const Hop& local, std::size_t slot_offset) const {
    for (const int peer : hierarchy_.node_of(rank_)) {
      sums.inputs.push_back({{nullptr, static_cast<std::uint32_t>(peer)},
                             peer == rank_ ? Address{} : local.inboxes[peer] + slot_offset});
    }
  }

  /// Of a part whose slot lies at `slot_offset` in each input. It lacks a place for its result.
  [[nodiscard]] PlannedSum sum_of(const Part& part, std::size_t slot_offset) const {
    const TensorSpec& item = items_[part.item];
    const Place own = in_whole(item.input, item, part);
    PlannedSum sum{{nullptr, slot_offset, slot_offset + part.codes, slot_offset + part.scales,
                    *item.input.dtype},
                   address_of(own)};
    if (item.source == Source::quantize) {
      sum.result = piece_at(item, own);
    } else if (rule_.has_header) {
      sum.result.piece =
          unscaled_piece(nullptr, item.dtype, item.dtype, own.extent, {{}, own.box.extent});
    }
    sum.result.piece.extent = part.box.extent;
    sum.result.item = static_cast<std::uint32_t>(part.item);
    return sum;
  }

  [[nodiscard]] PlannedSum own_sum_of(const Part& part) const {
    PlannedSum sum = sum_of(part, 0);
    if (has_two_levels()) sum.sources.forwarded_offset = part.forwarded_offset;
    visit_wide(element_of(*items_[part.item].output.dtype),
               [&]<class Wide>(Wide) { sum.sources.largest = Wide::kLargest; });
    return sum;
  }

  void write_to_slot(PlannedSum& sum, const Part& part, Address slot,
                     std::uint32_t rounding) const {
    PlannedPiece& result = sum.result;
    if (!result.piece.has_scales()) result.strided = slot + part.codes;
    if (!rule_.has_header) return;
    result.piece.forwards_faults = true;
    result.codes = slot + part.codes;
    result.scales = slot + part.scales;
    result.rounding = rounding;
    if (part.codes == sizeof(Header)) result.header = slot;
  }

  /// Sums whose scale groups the kernel cannot measure pass through memory in f32.
  void add_sums(step::Reduce sums) {
    sums.is_plain = !rule_.has_header;
    step::Pack later;
    std::size_t scratch_bytes = 0;
    for (PlannedSum& sum : sums.outputs) {
      Piece& piece = sum.result.piece;
      if (!sum.result.codes || !piece.has_scales() || can_requantize(piece.scaling, piece.extent))
        continue;
      piece.element = Element::f32;
      piece.strides = dense_strides(piece.extent);
      sum.result.strided = Address{Buffer::sum_scratch} + scratch_bytes;
      scratch_bytes += aligned(volume(piece.extent) * sizeof(float));
      later.pieces.push_back(sum.result);
      sum.result.codes = {};
    }
    plan_.reserve(Buffer::sum_scratch, scratch_bytes);
    plan_.add(std::move(sums));
    if (!later.pieces.empty()) plan_.add(std::move(later));
  }

  PlanBuilder& plan_;
  std::span<const TensorSpec> items_;
  const ReduceRule& rule_;
  const Hierarchy& hierarchy_;
  Path path_;
  const ChunkLayout& chunk_;
  GatherSlots slots_;
  int rank_;
  int ranks_;
  bool shares_;
  std::uint8_t node_headroom_;             ///< Enough for the sum of any node to stay within f32.
  std::vector<std::size_t> slot_offsets_;  ///< By owner, in the message to its aggregator.
};

}  // namespace

void plan_reduction(PlanBuilder& plan, std::span<const TensorSpec> items, const ReduceRule& rule) {
  const Topology& topology = plan.topology();
  // Plain tensors keep to one level, since a second would round them twice.
  const Hierarchy hierarchy(topology.nodes, rule.has_header);
  const bool has_levels = plan.has_levels() && rule.has_header;
  const std::size_t depth = rule.shares_results ? kAllReduceDepth : kLevelsDepth;
  const std::size_t chunk_bytes =
      has_levels ? plan.pipelined_chunk_bytes(items, depth) : topology.chunk_bytes;
  const std::vector<ChunkLayout> chunks =
      lay_out_slices(items, topology.ranks(), chunk_bytes / topology.ranks(), rule.has_header);
  if (chunks.empty()) return;
  const Path path = plan.choose_path(most_at_once(chunks, true), rule.has_header, has_levels);

  plan.begin_phase(path, depth);
  for (std::size_t number = 0; number < chunks.size(); ++number) {
    plan.begin_chunk(number);
    ChunkPlanner(plan, items, rule, hierarchy, path, chunks[number]).plan();
  }
  plan.release_peers(
      output_regions(items, rule.shares_results ? std::nullopt : std::optional(topology.rank)));
}

}  // namespace fp8comm::detail
