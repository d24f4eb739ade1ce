#include "src/fsdp/weight_gather.hpp"

#include <algorithm>
#include <iterator>

#include "src/collectives/maximum.hpp"
#include "src/plan/pieces.hpp"
#include "src/plan/planners.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

std::uint64_t new_identity() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

// The memory that outlasts an unshard's call, in the order of Bindings::held.
constexpr Address kTable{Buffer::held, 0};
constexpr Address kMessage{Buffer::held, 1};

void plan_unshard(PlanBuilder& plan, const CallSpec& spec, const AmaxEntries& entries,
                  bool decodes_at_once) {
  const int ranks = plan.topology().ranks();
  const bool has_levels = plan.has_levels();
  const std::size_t chunk_bytes =
      has_levels ? std::max(plan.pipelined_chunk_bytes(spec.items), ranks * kAmpleSlot) : kOneChunk;
  const std::vector<ChunkLayout> chunks =
      lay_out_weights(spec.items, entries, ranks, chunk_bytes).chunks;
  const Path path = plan.choose_path(most_at_once(chunks, has_levels), true, has_levels);
  const bool decodes = decodes_at_once && path.link == Link::peer_memory;

  plan.begin_phase(path);
  step::Unpack later;
  Address next = kMessage;
  for (std::size_t number = 0; number < chunks.size(); ++number) {
    const ChunkLayout& chunk = chunks[number];
    const GatherSlots slots(chunk, kOneChunk);
    // Chunks that are kept share no buffer, and one launch checks all their headers.
    plan.begin_chunk(decodes ? number : 0);
    if (decodes) {
      const Hop hop = gather_hop(plan, path, chunk, slots);
      send_gather(plan, spec, chunk, hop, kTable);
      plan.add(unpack_gather(spec, chunk, hop));
      continue;
    }
    const Hop hop = gather_hop(plan, path, chunk, slots, {}, next);
    const Hop kept = gather_hop(plan, {Link::transport, has_levels}, chunk, slots, {}, next);
    if (plan.topology().deterministic) plan.add(step::Fill{next, kept.end, 0xFF});
    send_gather(plan, spec, chunk, hop, kTable);
    // The other ranks' buffers are theirs again after this call, so what is in them is copied.
    if (path.link == Link::peer_memory) copy_inboxes(plan, chunk, hop, kept);
    std::ranges::move(unpack_gather(spec, chunk, kept).pieces, std::back_inserter(later.pieces));
    next = next + kept.end;
  }
  plan.set_kept_bytes(next.offset);
  plan.release_peers(decodes ? output_regions(spec.items)
                             : std::vector<PlannedRegion>{{kMessage, next.offset}});
  if (!later.pieces.empty()) plan.add_last(std::move(later));
  plan_empty_scales(plan, spec.items);
}

/// Either list may be empty.
void bind_tensors(Bindings& bindings, std::span<const TensorPointers> shards,
                  std::span<const TensorPointers> wholes) {
  for (std::size_t i = 0; i < std::max(shards.size(), wholes.size()); ++i) {
    bindings.add(shards.empty() ? TensorPointers{} : shards[i],
                 wholes.empty() ? TensorPointers{} : wholes[i]);
  }
}

}  // namespace

WeightGather::WeightGather(Communicator::Impl& communicator, std::string unit,
                           std::span<const Parameter> parameters, const WeightRecipes& recipes)
    : communicator_(communicator),
      unit_(std::move(unit)),
      serial_number_(new_identity()),
      identity_(serial_number_) {
  WeightSpec spec =
      describe_weights(unit_, parameters, communicator.rank(), communicator.size(), recipes);
  entries_ = std::move(spec.entries);
  table_ = lay_out_weights(spec.call.items, entries_, communicator.size());
  table_.chunks = std::vector<ChunkLayout>();
  std::erase_if(table_.measured,
                [&](const Part& part) { return part.rank != communicator.rank(); });
  table_.measured.shrink_to_fit();

  const auto planner = [&](bool decodes_at_once) {
    return [entries = entries_, decodes_at_once](PlanBuilder& plan, const CallSpec& call) {
      plan_unshard(plan, call, entries, decodes_at_once);
    };
  };
  if (*communicator.options().peer_memory) immediate_ = {spec.call, planner(true)};
  deferred_ = {std::move(spec.call), planner(false)};
  names_hash_ = hash_of_text(unit_);
  for (const Parameter& parameter : parameters)
    names_hash_ = hash_of(names_hash_, hash_of_text(parameter.name));
}

// The units' tables lie end to end, so that one launch fills them and one reduction serves all.
PreparedCall WeightGather::prepare_measuring(std::span<const Shards> units) {
  CallSpec spec{"measure_scales"};
  GatherBatch tables;
  for (const Shards& unit : units) {
    const GatherBatch& table = unit.gather->table_;
    for (Part part : table.measured) {
      part.item += spec.items.size();
      part.amax += static_cast<std::int64_t>(tables.table_bytes / sizeof(float));
      tables.measured.push_back(part);
    }
    for (TensorSpec item : unit.gather->deferred_.spec.items) {
      item.input.data = input_of(spec.items.size());
      spec.items.push_back(std::move(item));
    }
    tables.table_bytes += table.table_bytes;
    tables.spans_ranks |= table.spans_ranks;
  }
  return {std::move(spec), [tables](PlanBuilder& plan, const CallSpec& call) {
            measure_gather(plan, call.items, tables, kTable);
          }};
}

std::vector<Snapshot> WeightGather::measure(std::span<const Shards> units,
                                            Communicator::Impl& communicator, Stream stream) {
  std::size_t bytes = 0;
  for (const Shards& unit : units) bytes += unit.gather->table_bytes();
  std::vector<fsdp::Scales::State> states(units.size());
  if (bytes > 0) {
    const auto memory =
        std::make_shared<MultiStreamBuffer>(communicator.options().allocator, bytes, stream);
    CallKey key("measure_scales");
    Bindings bindings{.held = {memory->data()}};
    for (const auto& [gather, shards] : units) {
      key.add(gather->serial_number_);
      bind_tensors(bindings, shards, {});
    }
    PreparedCall& call = communicator.cache().find(key, [&] { return prepare_measuring(units); });
    const Work work = communicator.start(call, bindings, stream, memory.get());

    std::byte* table = memory->data();
    for (std::size_t i = 0; i < units.size(); ++i) {
      const WeightGather& gather = *units[i].gather;
      if (gather.table_bytes() == 0) continue;
      states[i] = {.version = bindings.frame.header.sequence,
                   .memory = memory,
                   .table = std::exchange(table, table + gather.table_bytes()),
                   .measured = work};
      for (const auto& [groups, first, count] : gather.entries_.shared) {
        const std::span entries(reinterpret_cast<std::int32_t*>(states[i].table) + first, count);
        for (Communicator::Impl* group : groups)
          states[i].measured = take_maximum(*group, "share_scales", entries, stream, memory.get());
      }
    }
  }
  std::vector<Snapshot> snapshots;
  snapshots.reserve(units.size());
  for (std::size_t i = 0; i < units.size(); ++i) {
    states[i].owner = units[i].gather->identity_;
    snapshots.push_back(std::make_shared<fsdp::Scales::State>(std::move(states[i])));
  }
  return snapshots;
}

std::unique_ptr<Message> WeightGather::start(std::span<const TensorPointers> shards,
                                             Snapshot scales, Stream stream,
                                             std::span<const TensorPointers> wholes) {
  if (scales) require_own(scales);
  const bool may_decode = immediate_ && !wholes.empty();
  PreparedCall& call = may_decode ? *immediate_ : deferred_;
  const Plan& plan = communicator_.plan_for(call, stream);
  auto message =
      std::make_unique<Message>(communicator_.options().allocator, plan.kept_bytes, stream);
  if (!scales) scales = measure(std::array{Shards{this, shards}}, communicator_, stream).front();
  if (scales->memory && scales->memory->home() != stream) scales->measured.wait(stream);

  message->plan = &plan;
  Bindings& bindings = message->bindings;
  bindings.held = {scales->table, message->buffer.data()};
  bindings.tag = hash_of(names_hash_, scales->version);
  bind_tensors(bindings, shards, wholes);
  const auto note_use_of_table = [&] {
    if (scales->memory) scales->memory->note_use(stream);
  };
  try {
    message->arrived = communicator_.start(call, bindings, stream, &message->buffer);
  } catch (const CommunicationError&) {
    note_use_of_table();  // The cast that reads it may have been queued.
    throw;
  }
  note_use_of_table();
  message->scales = std::move(scales);
  return message;
}

void WeightGather::finish(const Message& message, std::span<const TensorPointers> wholes,
                          Stream stream) {
  message.arrived.wait(stream);
  if (message.plan->finish.empty()) return;
  Bindings bindings = message.bindings;
  bindings.tensors.clear();
  bind_tensors(bindings, {}, wholes);
  const gpu::DeviceGuard guard(stream);
  detail::finish(*message.plan, bindings, stream);
  message.buffer.note_use(stream);
  if (!stream.is_cuda()) message.arrived.wait();  // It reports a header that differs.
}

void WeightGather::require_own(const Snapshot& scales) const {
  FP8COMM_REQUIRE(scales && scales->owner == identity_,
                  "unit '{}': the scales are not those of one of its unshards since it was loaded "
                  "or invalidated",
                  unit_);
}

void WeightGather::outdate_scales() { identity_ = new_identity(); }

}  // namespace fp8comm::detail
