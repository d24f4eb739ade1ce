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

/// The chunks in flight take turns at their stages. A stage waits only for its own chunk's last
/// transfer, so its kernels run beside the transfers of the others.
void run_phase(const Phase& phase, MemoryMap& memory, const Bindings& bindings, const Links& links,
               Call call) {
  const std::span<const Chunk> chunks = phase.chunks;
  std::vector<Join> joins(std::min(phase.depth, chunks.size()));
  call.overlap = joins.size() > 1;
  for (std::size_t first = 0; first < chunks.size(); first += joins.size()) {
    const auto in_flight = chunks.subspan(first, std::min(joins.size(), chunks.size() - first));
    bool any_left = true;
    for (std::size_t stage = 0; std::exchange(any_left, false); ++stage) {
      for (std::size_t lane = 0; lane < in_flight.size(); ++lane) {
        const Chunk& chunk = in_flight[lane];
        if (stage >= chunk.stages.size()) continue;
        any_left = true;
        wait_for(std::exchange(joins[lane], {}));
        memory.use_lane(lane);
        joins[lane] = run_stage(chunk.stages[stage], chunk.number, memory, bindings, links, call);
      }
    }
  }
  std::ranges::for_each(joins, wait_for);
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
