#include "fp8comm/cast.hpp"
#include "kernels/kernels.hpp"
#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/gather_pieces.hpp"

namespace fp8comm {
namespace detail {
namespace {

/// Runs a plan on one rank.
class Gatherer {
 public:
  Gatherer(Communicator::Impl& communicator, const Call& call, const Gather& gather,
           const GatherPlan& plan, std::byte* workspace)
      : communicator_(communicator),
        transport_(communicator.transport()),
        call_(call),
        gather_(gather),
        plan_(plan),
        workspace_(workspace) {
    frame_.header = gather.header.value_or(Header{});
    frame_.header.sequence = static_cast<std::uint32_t>(call.sequence);
    frame_.fault = communicator.health().fault_for(call);
  }

  /// While a chunk is on the wire, the one before it is decoded and the next is cast.
  void run(const Round& round) {
    measure(round);
    const std::size_t count = round.chunks.size();
    call_.overlap = count > 1;
    Join previous;
    for (std::size_t i = 0; i <= count; ++i) {
      Join current;
      if (i < count) {
        pack(round.chunks[i], buffer(i));
        current = move(round.chunks[i], buffer(i));
      }
      if (previous) previous();
      if (i > 0) unpack(round.chunks[i - 1], buffer(i - 1));
      previous = std::move(current);
    }
  }

 private:
  [[nodiscard]] std::uint32_t* table() const {
    return reinterpret_cast<std::uint32_t*>(workspace_);
  }

  [[nodiscard]] std::byte* buffer(std::size_t chunk) const {
    return workspace_ + plan_.table_bytes + chunk % 2 * plan_.buffer_bytes;
  }

  void measure(const Round& round) {
    if (round.table_bytes == 0) return;
    zero_bytes(table(), round.table_bytes, call_.stream);
    run_amax(pieces_to_measure(gather_, round, transport_.rank(), table()), call_.stream);
    if (!round.spans_ranks) return;
    // As integers, magnitudes keep their order, and a NaN wins.
    call_.overlap = false;
    transport_.all_reduce_max(call_, reinterpret_cast<std::int32_t*>(table()),
                              round.table_bytes / sizeof(std::int32_t));
    communicator_.count_transfer(round.table_bytes);
  }

  void pack(const Chunk& chunk, std::byte* buffer) const {
    const int rank = transport_.rank();
    Frame frame = frame_;
    if (gather_.header) frame.header_slot = reinterpret_cast<Header*>(buffer + chunk.offsets[rank]);
    frame.pad_pieces = true;
    frame.padding = buffer + chunk.ends[rank];
    frame.padding_bytes = static_cast<std::int64_t>(chunk.offsets[rank + 1] - chunk.ends[rank]);
    run_pack(pieces_to_pack(gather_, chunk, rank, table(), buffer), frame, call_.stream);
  }

  Join move(const Chunk& chunk, std::byte* buffer) {
    if (transport_.size() == 1) return {};
    const int rank = transport_.rank();
    const std::size_t bytes = chunk.offsets[rank + 1] - chunk.offsets[rank];
    Join join = chunk.even
                    ? transport_.all_gather(call_, buffer + chunk.offsets[rank], buffer, bytes)
                    : transport_.all_gather_uneven(call_, buffer, chunk.offsets);
    communicator_.count_transfer(bytes);
    return join;
  }

  void unpack(const Chunk& chunk, std::byte* buffer) const {
    run_unpack(pieces_to_unpack(gather_, chunk, buffer), frame_, call_.stream);
  }

  Communicator::Impl& communicator_;
  Transport& transport_;
  Call call_;
  const Gather& gather_;
  const GatherPlan& plan_;
  std::byte* workspace_;
  Frame frame_;
};

/// Whether the caller's own buffers already are the message. It looks at no pointer, so that all
/// ranks decide alike.
bool is_direct(const Gather& gather, int size) {
  if (gather.shardings.size() != 1 || gather.header) return false;
  const Sharding& item = gather.shardings[0];
  for (int rank = 1; rank < size; ++rank) {
    if (item.box_of(rank).extent != item.box_of(0).extent) return false;
  }
  return item.has_dense_shards() && gather.original_bytes > 0 &&
         gather.original_bytes % kWireAlignment == 0;
}

void gather_directly(Communicator::Impl& communicator, const Call& call, const Gather& gather) {
  Transport& transport = communicator.transport();
  const std::byte* send = mutable_bytes(gather.shards[0].data);
  std::byte* receive = mutable_bytes(gather.wholes[0].data);
  if (transport.size() == 1) return copy_bytes(receive, send, gather.original_bytes, call.stream);
  if (const Join join = transport.all_gather(call, send, receive, gather.original_bytes)) join();
  communicator.count_transfer(gather.original_bytes);
}

/// A tensor without elements sends nothing, but may still have scales.
void write_empty_scales(std::span<const GatherItem> items, Stream stream, Allocator* allocator) {
  std::vector<QuantizeItem> empty;
  for (const GatherItem& item : items) {
    const auto* whole = std::get_if<ScaledTensor>(&item.whole);
    if (whole == nullptr || numel(whole->shape) > 0) continue;
    QuantizeItem& cast = empty.emplace_back();
    cast.input.shape = whole->shape;
    cast.output = *whole;
    cast.output.recipe.stochastic = false;
  }
  if (!empty.empty()) quantize(empty, stream, allocator);
}

}  // namespace
}  // namespace detail

Work Communicator::all_gather(std::span<const GatherItem> items, Stream stream) {
  Impl& communicator = impl();
  const Options& options = communicator.options();
  const detail::Gather gather = detail::check_gather(items, rank(), size(), *options.chunk_bytes);
  const bool direct = detail::is_direct(gather, size());
  const detail::GatherPlan plan =
      direct ? detail::GatherPlan{}
             : detail::plan_gather(gather.shardings, size(), *options.chunk_bytes,
                                   gather.header.has_value());

  const auto body = [&](const detail::Call& call, std::byte* workspace) {
    if (direct) {
      detail::gather_directly(communicator, call, gather);
    } else {
      detail::Gatherer gatherer(communicator, call, gather, plan, workspace);
      for (const detail::Round& round : plan.rounds) gatherer.run(round);
      detail::write_empty_scales(items, stream, options.allocator.get());
    }
    if (size() > 1) communicator.count_original(gather.original_bytes);
  };
  return communicator.run("all_gather", stream, plan.workspace_bytes(), body);
}

}  // namespace fp8comm
