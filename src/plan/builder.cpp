#include "src/plan/builder.hpp"

#include <algorithm>
#include <utility>

#include "src/plan/gather_layout.hpp"
#include "src/runtime/hash.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/overloaded.hpp"

namespace fp8comm::detail {
namespace {

/// Two let one chunk's kernels run beside the other's transfers.
constexpr std::size_t kTransportDepth = 2;

std::size_t host_bytes_of(const Step& step) {
  const auto bytes = [](const auto& list) { return list.size() * sizeof list.front(); };
  return sizeof step + std::visit(Overloaded{[&](const step::Reduce& sum) {
                                               return bytes(sum.outputs) + bytes(sum.inputs);
                                             },
                                             [&](const auto& other) -> std::size_t {
                                               if constexpr (requires { other.pieces; })
                                                 return bytes(other.pieces);
                                               return 0;
                                             }},
                                  step);
}

/// A message counts once, however many ranks receive it.
Traffic traffic_of(const Transfer& transfer, const Topology& topology) {
  const int own = topology.rank;
  const auto is_remote = [&](std::uint64_t node) { return node != topology.nodes[own]; };
  Traffic traffic;
  const auto to_all = [&](std::size_t bytes) {
    traffic.add(bytes, std::ranges::any_of(topology.nodes, is_remote));
  };
  std::visit(Overloaded{[&](const transfer::AllGather& gather) { to_all(gather.bytes_per_rank); },
                        [&](const transfer::UnevenGather& gather) {
                          to_all(gather.offsets[own + 1] - gather.offsets[own]);
                        },
                        [&](const transfer::Broadcast& broadcast) {
                          to_all(broadcast.root == own ? broadcast.bytes : 0);
                        },
                        [&](const transfer::AllToAll& exchange) {
                          for (int peer = 0; peer < topology.ranks(); ++peer) {
                            const std::size_t bytes =
                                exchange.send_offsets[peer + 1] - exchange.send_offsets[peer];
                            if (peer != own) traffic.add(bytes, is_remote(topology.nodes[peer]));
                          }
                        },
                        [&](const transfer::Sends& step) {
                          if (!step.relays && !step.sends.empty()) to_all(step.sends[0].bytes);
                        },
                        [&](const transfer::PeerExchange& exchange) {
                          if (!exchange.relays) traffic.add(exchange.bytes, false);
                        },
                        [&](const auto& other) { to_all(other.bytes); }},
             transfer);
  return traffic;
}

Header header_of(const CallSpec& spec, std::uint64_t options_hash) {
  Hash hash;
  hash.add_text(spec.operation);
  hash.add(options_hash, spec.root.value_or(0), spec.op.value_or(ReduceOp::sum),
           bits_of(spec.divisor));
  std::optional<Recipe> first;
  for (const TensorSpec& item : spec.items) {
    hash.add(item.source, item.dtype, item.recipe.scaling, item.recipe.pow2, item.shape.size(),
             item.dim);
    for (const std::int64_t length : item.shape) hash.add(length);
    for (std::size_t i = 0; spec.received.empty() && i < item.bounds.size(); ++i)
      hash.add(item.bounds[i]);
    // A slice's owner decides for all ranks what overflows.
    if (spec.shares_results) hash.add(item.output.dtype.value_or(item.dtype));
    if (!first && item.source != Source::bytes) first = item.recipe;
  }
  const Recipe recipe = first.value_or(Recipe{});
  return {0, static_cast<std::uint8_t>(recipe.scaling), static_cast<std::uint8_t>(recipe.dtype),
          recipe.pow2, hash.value()};
}

}  // namespace

std::size_t PlanBuilder::pipelined_chunk_bytes(std::span<const TensorSpec> items,
                                               std::size_t depth) const {
  // A smaller one would cost the host more time than it takes on the network.
  constexpr std::size_t kLeastChunk = std::size_t{32} << 20;
  std::size_t bytes = 0;
  for (const TensorSpec& item : items) bytes += storage_bytes(item.dtype, item.whole);
  // Parts are halved until they fit, so a third makes about four chunks.
  const std::size_t wanted = std::max({bytes / 3, kLeastChunk, topology_.ranks() * kAmpleSlot});
  // A deeper pipeline takes no more workspace, unless a message to each peer would get too short.
  // Peer memory cannot grow.
  const std::size_t usual = topology_.chunk_bytes;
  const std::size_t grown = usual / 1024 * 3 * topology_.ranks();
  const std::size_t limit = topology_.peer_capacity > 0 ? usual : std::max(usual, grown);
  return std::min(wanted, limit * kTransportDepth / depth);
}

Path PlanBuilder::choose_path(std::size_t bytes, bool has_header, bool has_levels) {
  const bool is_within_node = has_levels || !hierarchy_.has_two_levels();
  if (!has_header || !is_within_node || bytes == 0 || bytes > topology_.peer_capacity)
    return {Link::transport, has_levels};
  plan_.peer_bytes = std::max(plan_.peer_bytes, bytes);
  return {Link::peer_memory, has_levels};
}

// Over peer memory alone nothing moves beside the kernels, so there chunks take turns.
void PlanBuilder::begin_phase(Path path, std::size_t levels_depth) {
  plan_.phases.push_back({path.has_levels                ? levels_depth
                          : path.link == Link::transport ? kTransportDepth
                                                         : 1});
}

void PlanBuilder::begin_chunk(std::size_t number) {
  Phase& phase = plan_.phases.back();
  phase.chunks.push_back({number});
  plan_.chunks_in_flight =
      std::max(plan_.chunks_in_flight, std::min(phase.depth, phase.chunks.size()));
}

Stage& PlanBuilder::open_stage() {
  if (plan_.phases.empty()) begin_phase();
  if (plan_.phases.back().chunks.empty()) begin_chunk(0);
  std::vector<Stage>& stages = plan_.phases.back().chunks.back().stages;
  if (stages.empty() || stages.back().link != Link::none) {
    stages.emplace_back();
    plan_.host_bytes += sizeof(Stage) + 2 * topology_.nodes.size_bytes();
  }
  return stages.back();
}

Address PlanBuilder::reserve(Buffer buffer, std::size_t bytes) {
  std::size_t& reserved = plan_.buffer_bytes.at(static_cast<std::size_t>(buffer));
  reserved = std::max(reserved, round_up<std::size_t>(bytes, kWireAlignment));
  return {buffer};
}

void PlanBuilder::add(Step step) {
  if (const auto* pack = std::get_if<step::Pack>(&step)) {
    std::size_t table_bytes = 0;
    for (const PlannedPiece& planned : pack->pieces)
      table_bytes += planned.amax ? 0 : amax_bytes({&planned.piece, 1}) * planned.piece.senders;
    reserve(Buffer::amax_table, table_bytes);
  }
  plan_.host_bytes += host_bytes_of(step);
  open_stage().steps.push_back(std::move(step));
}

void PlanBuilder::add(Transfer transfer, Level level) {
  if (topology_.ranks() == 1) {
    if (const auto* gather = std::get_if<transfer::AllGather>(&transfer))
      add(step::Copy{gather->receive, gather->send, gather->bytes_per_rank});
    if (const auto* exchange = std::get_if<transfer::AllToAll>(&transfer))
      add(step::Copy{exchange->receive, exchange->send, exchange->send_offsets.back()});
    return;
  }
  Stage& stage = open_stage();
  const auto* exchange = std::get_if<transfer::PeerExchange>(&transfer);
  if (exchange != nullptr && topology_.deterministic)
    stage.steps.insert(stage.steps.begin(), step::Fill{{Buffer::own_peer}, exchange->bytes, 0xFF});
  reads_peers_ |= exchange != nullptr;
  stage.link = exchange != nullptr ? Link::peer_memory : Link::transport;
  if (exchange == nullptr && topology_.has_links && level != Level::group) {
    stage.level = level;
    plan_.levels.set(static_cast<std::size_t>(level));
  }
  stage.traffic = traffic_of(transfer, topology_);
  stage.transfer = std::move(transfer);
}

void PlanBuilder::add_maximum(Address int32s, std::size_t bytes) {
  if (choose_path(bytes).link == Link::transport) return add(transfer::Maximum{int32s, bytes});
  add(step::Copy{{Buffer::own_peer}, int32s, bytes});
  add(transfer::PeerExchange{bytes});
  step::Reduce maximum{.op = ReduceOp::max, .is_plain = true};
  for (std::uint32_t rank = 0; rank < topology_.nodes.size(); ++rank)
    maximum.inputs.push_back({.message = {Buffer::peer, rank}});
  step::Reduce::Output& output = maximum.outputs.emplace_back();
  output.sources.own_dtype = DType::i32;
  output.result.strided = int32s;
  output.result.piece.extent = {1, 1, 1, static_cast<std::int64_t>(bytes / sizeof(std::int32_t))};
  add(std::move(maximum));
  release_peers({{int32s, bytes}});
}

void PlanBuilder::release_peers(std::vector<PlannedRegion> outputs) {
  if (std::exchange(reads_peers_, false)) add(step::ReleasePeers{std::move(outputs)});
}

void PlanBuilder::add_last(Step step) {
  plan_.host_bytes += host_bytes_of(step);
  plan_.finish.push_back(std::move(step));
}

Plan PlanBuilder::finish(const CallSpec& spec, std::uint64_t options_hash) && {
  if (spec.has_header()) plan_.header = header_of(spec, hash_of(options_hash, plan_.agreed_chunks));
  return std::move(plan_);
}

}  // namespace fp8comm::detail
