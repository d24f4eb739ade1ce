#include "src/execute/executor.hpp"

#include <algorithm>

#include "src/execute/steps.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm::detail {
namespace {

/// Starts a transfer on its link.
struct TransferVisitor {
  MemoryMap& memory;
  const Links& links;
  const Call& call;

  Join operator()(const transfer::AllGather& gather) const {
    return links.transport.all_gather(call, memory[gather.send], memory[gather.receive],
                                      gather.bytes_per_rank);
  }

  Join operator()(const transfer::UnevenGather& gather) const {
    return links.transport.all_gather_uneven(call, memory[gather.buffer], gather.offsets);
  }

  Join operator()(const transfer::AllToAll& exchange) const {
    return links.transport.all_to_all(call, memory[exchange.send], exchange.send_offsets,
                                      memory[exchange.receive], exchange.receive_offsets);
  }

  Join operator()(const transfer::Sends& planned) const {
    const auto bind = [&](std::span<const transfer::Sends::Message> messages) {
      std::vector<PeerBuffer> buffers;
      buffers.reserve(messages.size());
      for (const auto& [data, bytes, peer] : messages)
        buffers.push_back({memory[data], bytes, peer});
      return buffers;
    };
    return links.transport.transfer(call, bind(planned.sends), bind(planned.receives));
  }

  Join operator()(const transfer::Broadcast& broadcast) const {
    return links.transport.broadcast(call, memory[broadcast.buffer], broadcast.bytes,
                                     broadcast.root);
  }

  Join operator()(const transfer::Maximum& maximum) const {
    links.transport.all_reduce_max(call, reinterpret_cast<std::int32_t*>(memory[maximum.int32s]),
                                   maximum.bytes / sizeof(std::int32_t));
    return {};
  }

  Join operator()(const transfer::Reductions& planned) const {
    std::vector<Reduction> reductions;
    reductions.reserve(planned.list.size());
    for (const auto& [reduction, send, receive] : planned.list) {
      reductions.emplace_back(reduction).send = memory[send];
      reductions.back().receive = memory[receive];
    }
    links.transport.reduce(call, reductions);
    return {};
  }

  Join operator()(const transfer::PeerExchange& /*exchange*/) const {
    memory.set_peers(links.peer_memory->barrier(call));
    return {};
  }
};

Join run_stage(const Stage& stage, std::size_t chunk, MemoryMap& memory, const Bindings& bindings,
               const Links& links, Call call) {
  if (stage.link == Link::peer_memory)
    memory.set_own_peer(links.peer_memory->next_buffer(call.stream));
  StepRunner{memory, bindings, call.stream, chunk, links.peer_memory}.run(stage.steps);
  if (stage.link == Link::none) return {};
  links.on_transfer(stage);
  call.level = stage.level;
  const gpu::ProfilerRange range("wire");
  return std::visit(TransferVisitor{memory, links, call}, stage.transfer);
}

/// A chunk in flight.
struct Lane {
  std::size_t next_stage = 0;
  Join join;  ///< Of its last transfer.
};

/// In each turn a chunk enters a free lane, and every chunk in flight advances by a stage. The
/// newest goes first, so that each link has its next transfer queued before the stream waits for an
/// older one. All ranks thus use each link in the same order.
void run_phase(const Phase& phase, MemoryMap& memory, const Bindings& bindings, const Links& links,
               Call call) {
  const std::span<const Chunk> chunks = phase.chunks;
  std::vector<Lane> lanes(std::min(phase.depth, chunks.size()));
  call.overlap = lanes.size() > 1;
  const auto lane_of = [&](std::size_t i) -> Lane& { return lanes[i % lanes.size()]; };
  const auto is_done = [&](std::size_t i) {
    return lane_of(i).next_stage == chunks[i].stages.size();
  };
  for (std::size_t begun = 0, ended = 0; ended < chunks.size();) {
    if (begun < chunks.size() && begun - ended < lanes.size()) lane_of(begun++).next_stage = 0;
    for (std::size_t i = begun; i-- > ended;) {
      Lane& lane = lane_of(i);
      memory.use_lane(i % lanes.size());
      while (!is_done(i)) {
        const Stage& stage = chunks[i].stages[lane.next_stage++];
        wait_for(std::exchange(lane.join, {}));
        lane.join = run_stage(stage, chunks[i].number, memory, bindings, links, call);
        // A rank must queue its reads of peer memory before its next exchange there.
        if (stage.link != Link::peer_memory) break;
      }
    }
    while (ended < begun && is_done(ended)) ++ended;
  }
  for (const Lane& lane : lanes) wait_for(lane.join);
}

}  // namespace

void Bindings::add(TensorPointers input, TensorPointers output) {
  tensors.insert(tensors.end(), {mutable_bytes(input.data), mutable_bytes(input.scales),
                                 mutable_bytes(output.data), mutable_bytes(output.scales)});
}

void start(const Plan& plan, const Bindings& bindings, const Links& links, const Call& call) {
  MemoryMap memory(plan, bindings);
  for (const Phase& phase : plan.phases) run_phase(phase, memory, bindings, links, call);
}

void finish(const Plan& plan, const Bindings& bindings, Stream stream) {
  const MemoryMap memory(plan, bindings);
  StepRunner{memory, bindings, stream}.run(plan.finish);
}

}  // namespace fp8comm::detail
