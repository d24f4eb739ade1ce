#include "src/fsdp/traffic.hpp"

#include <numeric>

#include "src/collectives/all_reduce_slices.hpp"
#include "src/collectives/make_communicator.hpp"

namespace fp8comm::detail {
namespace {

Encoding gradient_encoding(const Parameter& parameter, const Recipe& recipe) {
  return encoding_of(gradient_route(parameter, parameter.dtype, recipe), parameter.dtype, recipe);
}

/// Every other rank sends each slice to its owner. Two levels move as many bytes as one.
std::size_t reduction_bytes(std::span<const Sharding> items, int ranks, bool gathers_results) {
  const std::size_t chunk_bytes = *resolve({}).chunk_bytes;
  std::size_t bytes = 0;
  for (const Chunk& chunk : plan_slices(items, ranks, chunk_bytes / ranks, true)) {
    bytes += std::reduce(chunk.bytes.begin(), chunk.bytes.end());
    if (gathers_results) bytes += GatherLayout(chunk, chunk_bytes).offsets.back();
  }
  return (ranks - 1) * bytes;
}

}  // namespace

std::size_t unshard_bytes(std::span<const Parameter> parameters, int ranks,
                          const WeightRecipes& recipes) {
  const WeightPlan plan = plan_weights("", parameters, ranks, recipes);
  const std::size_t slots = plan.layout ? plan.layout->offsets.back() : 0;
  // An all-reduce moves its buffer twice.
  const std::size_t table = plan.round.spans_ranks ? 2 * plan.round.table_bytes : 0;
  return (ranks - 1) * (slots + table);
}

std::size_t reduce_scatter_bytes(std::span<const Parameter> parameters, int ranks,
                                 const Recipe& recipe) {
  std::vector<Sharding> items;
  for (const Parameter& parameter : parameters) {
    Sharding& item =
        items.emplace_back(shard_parameter(padded_shape(parameter, ranks), parameter.dim, ranks));
    static_cast<Encoding&>(item) = gradient_encoding(parameter, recipe);
  }
  return reduction_bytes(items, ranks, false);
}

std::size_t all_reduce_bytes(std::span<const Payload> tensors, int ranks, const Recipe& recipe) {
  std::vector<Sharding> items;
  for (const Payload& tensor : tensors) {
    const Encoding encoding =
        encoding_of({fallback_reason(tensor, recipe).empty()}, tensor.to, recipe);
    Sharding item = spread(cuttable(tensor.shape, encoding), items.size(), ranks);
    static_cast<Encoding&>(item) = encoding;
    items.push_back(std::move(item));
  }
  return reduction_bytes(items, ranks, true);
}

}  // namespace fp8comm::detail
