#include "src/fsdp/weight_gather.hpp"

#include <algorithm>

#include "kernels/kernels.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

constexpr auto kOneChunk = static_cast<std::size_t>(kUnbounded);

std::uint64_t new_identity() {
  static std::atomic<std::uint64_t> count = 0;
  return ++count;
}

void require_sendable_unquantized(const Parameter& parameter) {
  const DType from = parameter.shard_dtype;
  const DType to = parameter.dtype;
  FP8COMM_REQUIRE(from == to || (from == DType::f32 && is_wide(to)) || numel(parameter.shape) == 0,
                  "it travels unquantized from {} to {}; the two must be equal, or f32 and a "
                  "16-bit float",
                  name(from), name(to));
}

/// Runs a collective that writes to `memory`, which a failed transfer may go on doing.
Work run_into(SharedMemory& memory, Communicator::Impl& communicator, std::string_view operation,
              const Communicator::Impl::Sign& sign, const Communicator::Impl::Body& body) {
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
                           std::span<const Parameter> parameters,
                           const std::optional<Recipe>& recipe)
    : communicator_(communicator), unit_(std::move(unit)), identity_(new_identity()) {
  const int rank = communicator.transport().rank();
  const int ranks = communicator.transport().size();
  in_unit(unit_, nullptr, [&] {
    FP8COMM_REQUIRE(parameters.size() <= limits::kItems, "it has {} parameters; the limit is {}",
                    parameters.size(), limits::kItems);
    if (recipe) require_valid(*recipe, {1, 1});
    FP8COMM_REQUIRE(!recipe || !recipe->stochastic,
                    "the weights' recipe is stochastic, so backward would not see the weights "
                    "that forward saw; only gradients take that");
  });
  HeaderMaker header(0);
  header.add_name(unit_);
  std::size_t bytes = 0;
  for (const Parameter& parameter : parameters) {
    in_unit(unit_, &parameter, [&] {
      Sharding& item = items_.emplace_back(shard_parameter(parameter.shape, parameter.dim, ranks));
      bytes += numel(parameter.shape) * size_of(parameter.dtype);
      FP8COMM_REQUIRE(bytes <= limits::kCallBytes,
                      "with it, the unit's parameters have {} bytes; the limit is {}", bytes,
                      limits::kCallBytes);
      const Route route = weight_route(parameter, recipe);
      if (!route.quantized) require_sendable_unquantized(parameter);
      FP8COMM_REQUIRE(std::ranges::count(parameter.amax_peers, nullptr) == 0,
                      "one of its amax_peers is null");
      static_cast<Encoding&>(item) = encoding_of(route, parameter.dtype, recipe);
      shapes_.push_back(parameter.shape);
      header.add(item, parameter.shape, item.bounds, item.axis);
      header.add_name(parameter.name);
      tally_.add(route, volume(item.box_of(rank).extent) * size_of(parameter.dtype));
    });
  }
  header_ = header.sure_header();
  GatherPlan plan = plan_gather(items_, ranks, kOneChunk, true);
  if (!plan.rounds.empty()) {
    round_ = std::move(plan.rounds.front());
    layout_.emplace(round_.chunks.front(), kOneChunk);
  }
  if (recipe && recipe->scaling == Scaling::tensor) number_entries(parameters);
}

// Peers may hold other shapes, and so quantize other parameters. Each therefore has an entry, next
// to those with the same peers.
void WeightGather::number_entries(std::span<const Parameter> parameters) {
  std::vector<std::vector<Communicator::Impl*>> groups;
  for (const Parameter& parameter : parameters) {
    auto& own = groups.emplace_back();
    for (const Communicator* peer : parameter.amax_peers)
      own.push_back(&Communicator::Impl::of(*peer));
    if (std::ranges::find(peers_, own, &Peers::groups) == peers_.end()) peers_.push_back({own});
  }
  entries_.resize(parameters.size());
  std::int64_t next = 0;
  for (Peers& peers : peers_) {
    peers.first = next;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (groups[i] == peers.groups) entries_[i] = next++;
    }
    peers.count = next - peers.first;
  }
  std::erase_if(peers_, [](const Peers& peers) { return peers.groups.empty(); });
  const auto renumber = [&](std::vector<Part>& parts) {
    for (Part& part : parts) {
      if (part.amax != kNoAmax) part.amax = entries_[part.item];
    }
  };
  renumber(round_.measured);
  for (Chunk& chunk : round_.chunks) renumber(chunk.parts);
  const bool quantizes = std::ranges::count(items_, Source::quantize, &Sharding::source) > 0;
  round_.table_bytes = quantizes || has_peers() ? aligned(next * sizeof(float)) : 0;
  round_.spans_ranks = quantizes;
}

void WeightGather::sign(Signature& signature) const {
  for (std::size_t i = 0; i < items_.size(); ++i)
    signature.add(items_[i], shapes_[i], items_[i].bounds, items_[i].axis);
}

std::vector<Snapshot> WeightGather::measure(std::span<const Shards> units,
                                            Communicator::Impl& communicator, Stream stream) {
  std::size_t bytes = 0;
  bool spans_ranks = false;
  for (const auto& [gather, shards] : units) {
    bytes += gather->round_.table_bytes;
    spans_ranks |= gather->round_.spans_ranks;
  }
  std::vector<fsdp::Scales::State> states(units.size());
  if (bytes > 0) {
    const auto memory =
        std::make_shared<SharedMemory>(communicator.options().allocator, bytes, stream);
    const auto sign = [&](Signature& signature) {
      for (const Shards& unit : units) unit.gather->sign(signature);
    };
    const auto body = [&](const Call& call, std::byte* tables) {
      std::vector<Piece> pieces;
      std::byte* table = tables;
      for (std::size_t i = 0; i < units.size(); ++i) {
        const WeightGather& gather = *units[i].gather;
        if (gather.round_.table_bytes == 0) continue;
        gather.steps().add_measuring(pieces, gather.round_, units[i].shards, table);
        states[i] = {.version = call.sequence, .memory = memory, .table = table};
        table += gather.round_.table_bytes;
      }
      zero_bytes(tables, bytes, stream);
      run_amax(std::move(pieces), stream);
      if (spans_ranks) communicator.take_maximum(call, tables, bytes);
    };
    const Work work = run_into(*memory, communicator, "measure_scales", sign, body);
    for (std::size_t i = 0; i < units.size(); ++i) {
      if (!states[i].memory) continue;
      states[i].measured = work;
      for (const Peers& peers : units[i].gather->peers_) {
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
      "unshard", stream, layout_ ? std::ranges::max(round_.chunks.front().bytes) : 0);
  const bool decodes = link != nullptr && !wholes.empty();
  const std::size_t bytes = layout_ && !decodes ? layout_->offsets.back() : 0;
  auto message = std::make_unique<Message>(options.allocator, bytes, stream);
  message->decoded = decodes;
  if (!scales) scales = measure(std::array{Shards{this, shards}}, communicator_, stream).front();
  if (scales->memory && scales->memory->home() != stream) scales->measured.wait(stream);

  const auto body = [&](const Call& call, std::byte* buffer) {
    if (!layout_) return;
    if (*options.deterministic) set_bytes(buffer, 0xFF, bytes, stream);
    message->frame = communicator_.frame_for(call, header_);
    message->frame.header.layout ^= scales->version;
    const Chunk& chunk = round_.chunks.front();
    const std::size_t own = chunk.bytes[rank];
    const auto slot = link != nullptr ? std::span(communicator_.begin_round(call, *link, own), own)
                                      : layout_->slot(buffer, rank);
    steps().pack(chunk, slot, shards, scales->table, {}, message->frame, stream);
    if (scales->memory) scales->memory->note_use(stream);
    if (link != nullptr) {
      read_peers(call, *link, *message, wholes);
    } else {
      wait_for(communicator_.gather_slots(call, buffer, *layout_));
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
  const Chunk& chunk = round_.chunks.front();
  GatherSteps own = steps();
  own.staggered = true;
  const auto slots = communicator_.meet(call, link, chunk.bytes[own.rank]);
  if (message.decoded) {
    own.unpack(chunk, slots, wholes, message.frame, call.stream);
    return link.seal(regions_of(wholes, items_), call.stream);
  }
  std::byte* buffer = message.buffer.data();
  for (std::size_t turn = 0; turn < slots.size(); ++turn) {
    const std::size_t sender = (own.rank + turn) % slots.size();
    copy_bytes(buffer + layout_->offsets[sender], slots[sender], chunk.bytes[sender], call.stream);
  }
  link.seal(std::array{Region{buffer, layout_->offsets.back()}}, call.stream);
}

void WeightGather::finish(const Message& message, std::span<const End> wholes,
                          Stream stream) const {
  message.arrived.wait(stream);
  if (!layout_ || message.decoded) return;
  const gpu::DeviceGuard guard(stream);
  steps().unpack(round_.chunks.front(), layout_->slots(message.buffer.data()), wholes,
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
