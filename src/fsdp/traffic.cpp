#include "src/fsdp/traffic.hpp"

#include <numeric>

#include "src/communicator/make_communicator.hpp"
#include "src/plan/all_reduce_slices.hpp"

namespace fp8comm::detail {
namespace {

Encoding gradient_encoding(const Parameter& parameter, const Recipe& recipe) {
  return encoding_of(gradient_route(parameter, parameter.dtype, recipe), parameter.dtype, recipe);
}

/// Every other rank sends each slice to its owner. Two levels move as many bytes as one.
std::size_t reduction_bytes(std::span<const TensorSpec> items, int ranks, bool gathers_results) {
  const std::size_t chunk_bytes = *resolve({}).chunk_bytes;
  std::size_t bytes = 0;
  for (const ChunkLayout& chunk : lay_out_slices(items, ranks, chunk_bytes / ranks, true)) {
    bytes += std::reduce(chunk.bytes.begin(), chunk.bytes.end());
    if (gathers_results) bytes += GatherSlots(chunk, chunk_bytes).offsets.back();
  }
  return (ranks - 1) * bytes;
}

}  // namespace

std::size_t unshard_bytes(std::span<const Parameter> parameters, int ranks,
                          const WeightRecipes& recipes) {
  const auto [call, entries] = describe_weights("", parameters, 0, ranks, recipes);
  const GatherBatch batch = lay_out_weights(call.items, entries, ranks);
  const std::size_t slots =
      batch.chunks.empty() ? 0 : GatherSlots(batch.chunks.front(), kOneChunk).offsets.back();
  // An all-reduce moves its buffer twice.
  const std::size_t table = batch.spans_ranks ? 2 * batch.table_bytes : 0;
  return (ranks - 1) * (slots + table);
}

std::size_t reduce_scatter_bytes(std::span<const Parameter> parameters, int ranks,
                                 const Recipe& recipe) {
  std::vector<TensorSpec> items;
  for (const Parameter& parameter : parameters) {
    TensorSpec& item =
        items.emplace_back(shard_parameter(padded_shape(parameter, ranks), parameter.dim, ranks));
    item.encode(gradient_encoding(parameter, recipe));
  }
  return reduction_bytes(items, ranks, false);
}

std::size_t all_reduce_bytes(std::span<const Payload> tensors, int ranks, const Recipe& recipe) {
  std::vector<TensorSpec> items;
  for (const Payload& tensor : tensors) {
    const Encoding encoding =
        encoding_of({fallback_reason(tensor, recipe).empty()}, tensor.to, recipe);
    TensorSpec item = spread(cuttable(tensor.shape, encoding), items.size(), ranks);
    item.encode(encoding);
    items.push_back(std::move(item));
  }
  return reduction_bytes(items, ranks, true);
}

}  // namespace fp8comm::detail
