#include <algorithm>

#include "src/plan/pieces.hpp"
#include "src/plan/planners.hpp"

namespace fp8comm::detail {
namespace {

/// Whether the caller's own buffers already are the message. It looks at no pointer, so that all
/// ranks decide alike.
bool is_direct(const CallSpec& spec, int ranks) {
  if (spec.items.size() != 1 || spec.has_header()) return false;
  if (spec.root) return true;
  const TensorSpec& item = spec.items[0];
  for (int rank = 1; rank < ranks; ++rank) {
    if (item.box_of(rank).extent != item.box_of(0).extent) return false;
  }
  return item.has_dense_shards() && spec.original_bytes > 0 &&
         spec.original_bytes % kWireAlignment == 0;
}

void plan_direct(PlanBuilder& plan, const TensorSpec& item, std::optional<int> root) {
  const std::size_t bytes = volume(item.box_of(root.value_or(0)).extent) * size_of(item.dtype);
  if (!root) return plan.add(transfer::AllGather{item.input.data, item.output.data, bytes});
  if (bytes > 0) plan.add(transfer::Broadcast{item.output.data, bytes, *root});
}

}  // namespace

void measure_gather(PlanBuilder& plan, std::span<const TensorSpec> items, const GatherBatch& batch,
                    Address amax_table) {
  PieceList pieces(items, false, amax_table);
  for (const Part& part : batch.measured) {
    const TensorSpec& item = items[part.item];
    if (part.rank == plan.topology().rank) pieces.measure(part, in_shard(item.input, item, part));
  }
  plan.begin_phase();
  plan.add(step::Fill{amax_table, batch.table_bytes});
  plan.add(step::Measure{pieces.take()});
  if (batch.spans_ranks) plan.add_maximum(amax_table, batch.table_bytes);
}

void send_gather(PlanBuilder& plan, const CallSpec& spec, const ChunkLayout& chunk, const Hop& hop,
                 Address amax_table) {
  const int rank = plan.topology().rank;
  if (spec.root.value_or(rank) == rank) {
    const Address slot = hop.outboxes.front();
    PieceList pieces(spec.items, false, amax_table);
    for (const Part& part : chunk.parts) {
      const TensorSpec& item = spec.items[part.item];
      if (part.rank == rank) pieces.pack(part, in_shard(item.input, item, part), slot);
    }
    plan.add(step::Pack{pieces.take(),
                        spec.has_header() ? slot : Address{},
                        {slot + chunk.bytes[rank], hop.outbox_bytes - chunk.bytes[rank]}});
  }
  hop.add_to(plan);
}

step::Unpack unpack_gather(const CallSpec& spec, const ChunkLayout& chunk, const Hop& hop) {
  const bool has_header = spec.has_header();
  PieceList pieces(spec.items, has_header);
  hop.each_part(chunk, [&](const Part& part, int sender) {
    const TensorSpec& item = spec.items[part.item];
    pieces.unpack(part, in_whole(item.output, item, part), hop.inboxes[part.rank], sender);
  });
  for (const auto [rank, label] : hop.senders) {
    if (has_header && !spec.root && chunk.bytes[rank] == sizeof(Header))
      pieces.check_header(label, hop.inboxes[rank]);
  }
  return {pieces.take()};
}

void plan_gather(PlanBuilder& plan, const CallSpec& spec, Address amax) {
  const Topology& topology = plan.topology();
  const bool sends = spec.root.value_or(topology.rank) == topology.rank;
  const bool receives = spec.root != topology.rank;
  if (is_direct(spec, topology.ranks())) return plan_direct(plan, spec.items[0], spec.root);
  if (!receives && topology.ranks() == 1) return;

  const bool has_levels = plan.has_levels() && spec.has_header() && !spec.root;
  const std::size_t chunk_bytes =
      has_levels ? plan.pipelined_chunk_bytes(spec.items) : topology.chunk_bytes;
  std::vector<GatherBatch> batches =
      lay_out_gather(spec.items, topology.ranks(), chunk_bytes, spec.has_header());
  // Even if one rank holds the whole tensor, the others need the amax that they are asked for.
  if (amax) batches.at(0).spans_ranks = true;
  std::size_t most = 0;
  for (const GatherBatch& batch : batches)
    most = std::max(most, most_at_once(batch.chunks, has_levels));
  const Path path = plan.choose_path(most, spec.has_header(), has_levels);

  std::size_t number = 0;
  for (const GatherBatch& batch : batches) {
    const Address table = plan.reserve(Buffer::amax_table, batch.table_bytes);
    if (sends && batch.table_bytes > 0) measure_gather(plan, spec.items, batch, table);
    plan.begin_phase(path);
    for (const ChunkLayout& chunk : batch.chunks) {
      plan.begin_chunk(number++);
      const Hop hop = gather_hop(plan, path, chunk, GatherSlots(chunk, chunk_bytes), spec.root);
      send_gather(plan, spec, chunk, hop, table);
      if (receives) plan.add(unpack_gather(spec, chunk, hop));
    }
  }
  plan.release_peers(receives ? output_regions(spec.items) : std::vector<PlannedRegion>());
  if (amax) plan.add_last(step::Copy{amax, {Buffer::amax_table}, sizeof(float)});
  if (receives) plan_empty_scales(plan, spec.items);
}

void plan_empty_scales(PlanBuilder& plan, std::span<const TensorSpec> items) {
  for (const TensorSpec& item : items) {
    if (!item.output.dtype && volume(item.whole) == 0)
      plan.add_last(step::EmptyScales{scales_of(item.output.data), item.shape, item.recipe});
  }
}

}  // namespace fp8comm::detail
