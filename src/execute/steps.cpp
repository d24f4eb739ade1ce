#include "src/execute/steps.hpp"

#include "fp8comm/cast.hpp"
#include "src/runtime/hash.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {
namespace {

struct StepVisitor : StepRunner {
  void operator()(const step::Fill& fill) const {
    set_bytes(memory[fill.to], fill.value, fill.bytes, stream);
  }

  void operator()(const step::Copy& copy) const {
    copy_bytes(memory[copy.to], memory[copy.from], copy.bytes, stream);
  }

  void operator()(const step::Measure& measure) const { run_amax(bind(measure.pieces), stream); }

  // The kernel that packs takes each repeat of a piece by itself.
  void operator()(const step::Pack& pack) const {
    std::vector<Piece> pieces;
    pieces.reserve(pack.pieces.size());
    for (const PlannedPiece& planned : pack.pieces) {
      const std::uint32_t repeats = planned.piece.senders;
      bind(pieces.emplace_back(planned.piece), planned);
      pieces.back().senders = 1;
      for (std::uint32_t i = 1; i < repeats; ++i) {
        Piece& next = pieces.emplace_back(Piece(pieces.back()));
        next.advance(1);
        next.rng_offset += planned.rng_step;
      }
    }
    Frame of_pack = pack.is_message ? frame() : Frame{};
    of_pack.header_slot = reinterpret_cast<Header*>(memory[pack.header]);
    of_pack.padding = memory[pack.padding.start];
    of_pack.padding_bytes = static_cast<std::int64_t>(pack.padding.bytes);
    run_quantize(std::move(pieces), of_pack, memory[{Buffer::amax_table}], stream);
  }

  void operator()(const step::Unpack& unpack) const {
    run_unpack(bind(unpack.pieces), frame(), stream);
  }

  void operator()(const step::Reduce& reduce) const {
    std::vector<Term> inputs;
    inputs.reserve(reduce.inputs.size());
    for (const auto& [term, message] : reduce.inputs)
      inputs.emplace_back(term).message = memory[message];
    std::vector<Sum> sums;
    sums.reserve(reduce.outputs.size());
    for (const auto& [sources, own, result] : reduce.outputs) {
      sums.push_back({sources, result.piece});
      bind(sums.back().result, result);
      sums.back().own = memory[own];
    }
    const Terms terms{inputs, reduce.op, reduce.divisor, reduce.accumulates};
    if (reduce.is_plain) return run_plain_reduce(sums, terms, stream);
    run_sum(std::move(sums), terms, frame(), stream);
  }

  void operator()(const step::EmptyScales& empty) const {
    if (memory.is_left_out(empty.scales)) return;
    QuantizeItem cast;
    cast.input.shape = empty.shape;
    cast.output = {nullptr, memory[empty.scales], empty.shape, empty.recipe};
    cast.output.recipe.stochastic = false;
    quantize(cast, stream, bindings.allocator);
  }

  void operator()(const step::ReleasePeers& release) const {
    std::vector<OutputRegion> regions;
    regions.reserve(release.outputs.size());
    for (const auto& [start, bytes, nan] : release.outputs) {
      if (!memory.is_left_out(start)) regions.push_back({memory[start], bytes, nan});
    }
    peer_memory->poison_on_failure(regions, stream);
  }

  [[nodiscard]] Frame frame() const {
    Frame of_chunk = bindings.frame;
    of_chunk.header.layout = hash_of(of_chunk.header.layout, bindings.tag, chunk);
    return of_chunk;
  }

  /// `piece` is a copy of the planned one, already in its list.
  void bind(Piece& piece, const PlannedPiece& planned) const {
    piece.strided = memory[planned.strided];
    piece.codes = memory[planned.codes];
    piece.scales = memory[planned.scales];
    piece.amax = reinterpret_cast<std::uint32_t*>(memory[planned.amax]);
    piece.header = reinterpret_cast<Header*>(memory[planned.header]);
    if (piece.stochastic) {
      piece.rng_offset += hash_of(planned.seed, bindings.rng_key, bindings.rng_rank,
                                  planned.rounding, planned.item);
    }
  }

  [[nodiscard]] std::vector<Piece> bind(std::span<const PlannedPiece> list) const {
    std::vector<Piece> pieces;
    pieces.reserve(list.size());
    for (const PlannedPiece& planned : list) {
      if (!memory.is_left_out(planned.strided)) bind(pieces.emplace_back(planned.piece), planned);
    }
    return pieces;
  }
};

}  // namespace

void StepRunner::run(std::span<const Step> steps) const {
  for (const Step& step : steps) std::visit(StepVisitor{*this}, step);
}

}  // namespace fp8comm::detail
