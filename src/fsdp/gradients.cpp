#include "src/fsdp/gradients.hpp"

#include <bit>

#include "src/runtime/launch.hpp"

namespace fp8comm::detail {
namespace {

/// Sums read dense slices, so those of a gradient that is divided along a later dim are copied.
/// Returns the distance between the copies, or zero if there is no need.
std::size_t staging_stride(const Sharding& item, const End& whole) {
  if (whole.slice_stride != 0 || item.has_dense_shards()) return 0;
  return aligned(volume(item.box_of(0).extent) * size_of(*whole.dtype));
}

/// Points the inputs at `staging`, and returns the copies that fill it.
std::vector<Piece> stage(Slices& slices, int ranks, std::byte* staging) {
  std::vector<Piece> copies;
  for (std::size_t i = 0; i < slices.inputs.size(); ++i) {
    const Sharding& item = slices.shardings[i];
    End& whole = slices.inputs[i];
    const std::size_t stride = staging_stride(item, whole);
    if (stride == 0) continue;
    for (int rank = 0; rank < ranks && volume(item.box_of(rank).extent) > 0; ++rank) {
      copies.push_back(copy_piece(whole.data, *whole.dtype, item.whole, item.box_of(rank)));
      copies.back().codes = staging + rank * stride;
    }
    whole = {staging, nullptr, whole.dtype, stride};
    staging += ranks * stride;
  }
  return copies;
}

}  // namespace

Work scatter_gradients(Communicator::Impl& communicator, std::string_view unit,
                       std::span<const Gradient> gradients, const std::optional<Recipe>& recipe,
                       const GradientEnding& ending, Stream stream) {
  constexpr std::string_view kName = "reduce_gradients";
  const Options& options = communicator.options();
  const int rank = communicator.transport().rank();
  const int ranks = communicator.transport().size();
  HeaderMaker header(hash_of(*options.chunk_bytes, options.ranks_per_node.value_or(0),
                             std::bit_cast<std::uint32_t>(ending.divisor)));
  header.add_name(unit);
  Slices slices;
  Tally tally;
  std::size_t staging_bytes = 0;
  for (const auto& [parameter, shape, whole, shard] : gradients) {
    Sharding& item = slices.shardings.emplace_back(shard_parameter(shape, parameter->dim, ranks));
    const Route route = gradient_route(*parameter, *whole.dtype, recipe);
    static_cast<Encoding&>(item) = encoding_of(route, *whole.dtype, recipe);
    slices.inputs.push_back(whole);
    slices.outputs.push_back(shard);
    header.add(item, shape, item.bounds, item.axis);
    header.add_name(parameter->name);  // Ranks may have left out different ones of one shape.
    tally.add(route, (numel(shape) - volume(item.box_of(rank).extent)) * size_of(*whole.dtype));
    staging_bytes += ranks * staging_stride(item, whole);
  }
  slices.header = header.sure_header();

  const gpu::DeviceGuard guard(stream);
  const Workspace staging(*options.allocator, staging_bytes, stream);
  std::vector<Piece> copies = stage(slices, ranks, staging.data());
  Reducer reducer(communicator, kName, stream, slices,
                  {.divisor = ending.divisor, .accumulates = ending.accumulate});
  const auto sign = [&](Signature& signature) {
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Sharding& item = slices.shardings[i];
      signature.add(item, gradients[i].shape, item.bounds, item.axis);
    }
  };
  const auto body = [&](const Call& call, std::byte* workspace) {
    for (const Tensor& shard : ending.zeroed)
      zero_bytes(shard.data, numel(shard.shape) * size_of(shard.dtype), stream);
    run_pack(std::move(copies), {}, stream);
    reducer.run(call, workspace);
    tally.count(communicator);
  };
  return communicator.run(kName, stream, reducer.workspace_bytes(), sign, body);
}

}  // namespace fp8comm::detail
