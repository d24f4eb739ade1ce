#include "src/fsdp/weight_gather.hpp"

#include <algorithm>

#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

std::uint64_t new_identity() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

/// Runs a collective that writes to `memory`, which a failed transfer may go on doing.
Work run_into(MultiStreamBuffer& memory, Communicator::Impl& communicator,
              std::string_view operation, const Communicator::Impl::Sign& sign,
              const Communicator::Impl::Body& body) {
  return communicator.run(operation, memory.home(), 0, sign, [&](const Call& call, std::byte*) {
    try {
      body(call, memory.data());
    } catch (...) {
      if (communicator.may_still_write()) memory.abandon();
      throw;
    }
  });
}

}  // namespace

WeightGather::WeightGather(Communicator::Impl& communicator, std::string unit,
                           std::span<const Parameter> parameters, const WeightRecipes& recipes)
    : communicator_(communicator),
      unit_(std::move(unit)),
      plan_(plan_weights(unit_, parameters, communicator.transport().size(), recipes)),
      identity_(new_identity()) {
  const int rank = communicator.transport().rank();
  HeaderMaker header(0);
  header.add_name(unit_);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    const Sharding& item = plan_.items[i];
    shapes_.push_back(parameter.shape);
    header.add(item, parameter.shape, item.bounds, item.axis);
    header.add_name(parameter.name);
    tally_.add(plan_.routes[i], volume(item.box_of(rank).extent) * size_of(parameter.dtype));
  }
  header_ = header.sure_header();
}

void WeightGather::sign(Signature& signature) const {
  for (std::size_t i = 0; i < plan_.items.size(); ++i)
    signature.add(plan_.items[i], shapes_[i], plan_.items[i].bounds, plan_.items[i].axis);
}

std::vector<Snapshot> WeightGather::measure(std::span<const Shards> units,
                                            Communicator::Impl& communicator, Stream stream) {
  std::size_t bytes = 0;
  bool spans_ranks = false;
  for (const auto& [gather, shards] : units) {
    bytes += gather->plan_.round.table_bytes;
    spans_ranks |= gather->plan_.round.spans_ranks;
  }
  std::vector<fsdp::Scales::State> states(units.size());
  if (bytes > 0) {
    const auto memory =
        std::make_shared<MultiStreamBuffer>(communicator.options().allocator, bytes, stream);
    const auto sign = [&](Signature& signature) {
      for (const Shards& unit : units) unit.gather->sign(signature);
    };
    const auto body = [&](const Call& call, std::byte* tables) {
      std::vector<Piece> pieces;
      std::byte* table = tables;
      for (std::size_t i = 0; i < units.size(); ++i) {
        const WeightGather& gather = *units[i].gather;
        if (gather.plan_.round.table_bytes == 0) continue;
        gather.steps().add_measuring(pieces, gather.plan_.round, units[i].shards, table);
        states[i] = {.version = call.sequence, .memory = memory, .table = table};
        table += gather.plan_.round.table_bytes;
      }
      zero_bytes(tables, bytes, stream);
      run_amax(std::move(pieces), stream);
      if (spans_ranks) communicator.take_maximum(call, tables, bytes);
    };
    const Work work = run_into(*memory, communicator, "measure_scales", sign, body);
    for (std::size_t i = 0; i < units.size(); ++i) {
      if (!states[i].memory) continue;
      states[i].measured = work;
      for (const WeightPlan::Peers& peers : units[i].gather->plan_.peers) {
        for (Communicator::Impl* group : peers.groups) {
          states[i].measured = run_into(
              *memory, *group, "share_scales",
              [&](Signature& signature) { signature.add({}, std::array{peers.count}); },
              [&](const Call& call, std::byte*) {
                group->take_maximum(call, states[i].table + peers.first * sizeof(float),
                                    peers.count * sizeof(float));
              });
        }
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

std::unique_ptr<Message> WeightGather::start(std::span<const End> shards, Snapshot scales,
                                             Stream stream, std::span<const End> wholes) const {
  if (scales) require_own(scales);
  const Options& options = communicator_.options();
  const int rank = communicator_.transport().rank();
  peer::Link* link = communicator_.link_for(
      "unshard", stream, plan_.layout ? std::ranges::max(plan_.round.chunks.front().bytes) : 0);
  const bool decodes = link != nullptr && !wholes.empty();
  const std::size_t bytes = plan_.layout && !decodes ? plan_.layout->offsets.back() : 0;
  auto message = std::make_unique<Message>(options.allocator, bytes, stream);
  message->decoded = decodes;
  if (!scales) scales = measure(std::array{Shards{this, shards}}, communicator_, stream).front();
  if (scales->memory && scales->memory->home() != stream) scales->measured.wait(stream);

  const auto body = [&](const Call& call, std::byte* buffer) {
    if (!plan_.layout) return;
    if (*options.deterministic) set_bytes(buffer, 0xFF, bytes, stream);
    message->frame = communicator_.frame_for(call, header_);
    message->frame.header.layout ^= scales->version;
    const Chunk& chunk = plan_.round.chunks.front();
    const std::size_t own = chunk.bytes[rank];
    const auto slot = link != nullptr ? std::span(communicator_.begin_round(call, *link, own), own)
                                      : plan_.layout->slot(buffer, rank);
    steps().pack(chunk, slot, shards, scales->table, {}, message->frame, stream);
    if (scales->memory) scales->memory->note_use(stream);
    if (link != nullptr) {
      read_peers(call, *link, *message, wholes);
    } else {
      wait_for(communicator_.gather_slots(call, buffer, *plan_.layout));
    }
    tally_.count(communicator_);
  };
  message->arrived =
      run_into(message->buffer, communicator_, "unshard", [&](Signature& to) { sign(to); }, body);
  message->scales = std::move(scales);
  return message;
}

void WeightGather::read_peers(const Call& call, peer::Link& link, const Message& message,
                              std::span<const End> wholes) const {
  const Chunk& chunk = plan_.round.chunks.front();
  GatherSteps own = steps();
  own.staggered = true;
  const auto slots = communicator_.meet(call, link, chunk.bytes[own.rank]);
  if (message.decoded) {
    own.unpack(chunk, slots, wholes, message.frame, call.stream);
    return link.poison_on_failure(regions_of(wholes, plan_.items), call.stream);
  }
  std::byte* buffer = message.buffer.data();
  for (std::size_t turn = 0; turn < slots.size(); ++turn) {
    const std::size_t sender = (own.rank + turn) % slots.size();
    copy_bytes(buffer + plan_.layout->offsets[sender], slots[sender], chunk.bytes[sender],
               call.stream);
  }
  link.poison_on_failure(std::array{OutputRegion{buffer, plan_.layout->offsets.back()}},
                         call.stream);
}

void WeightGather::finish(const Message& message, std::span<const End> wholes,
                          Stream stream) const {
  message.arrived.wait(stream);
  if (!plan_.layout || message.decoded) return;
  const gpu::DeviceGuard guard(stream);
  steps().unpack(plan_.round.chunks.front(), plan_.layout->slots(message.buffer.data()), wholes,
                 message.frame, stream);
  message.buffer.note_use(stream);
  if (!stream.is_cuda()) message.arrived.wait();  // It reports a foreign header.
}

void WeightGather::require_own(const Snapshot& scales) const {
  FP8COMM_REQUIRE(scales && scales->owner == identity_,
                  "unit '{}': the scales are not those of one of its unshards since it was loaded "
                  "or invalidated",
                  unit_);
}

void WeightGather::outdate_scales() { identity_ = new_identity(); }

}  // namespace fp8comm::detail
