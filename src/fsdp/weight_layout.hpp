#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "src/communicator/group.hpp"
#include "src/fsdp/layout.hpp"
#include "src/plan/gather_layout.hpp"

namespace fp8comm::detail {

/// On one level a unit is one chunk, since all of it waits between the two steps of an unshard.
constexpr auto kOneChunk = static_cast<std::size_t>(kUnbounded);

struct WeightRecipes {
  std::optional<Recipe> decoded;
  std::optional<Recipe> kept;  ///< For the parameters with keep_fp8.
};

/// The entries of a unit's table of largest magnitudes. If a recipe has `tensor` scaling, the table
/// starts with one for each parameter. What other scalings need comes after.
struct AmaxEntries {
  /// A run of entries whose maximum is also taken among the ranks of Parameter::amax_peers.
  struct Shared {
    std::vector<Communicator::Impl*> groups;
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  std::vector<std::int64_t> of_parameter;
  std::vector<Shared> shared;
};

struct WeightSpec {
  CallSpec call;
  AmaxEntries entries;
};

/// Throws InvalidArgument, which names the unit and the parameter.
WeightSpec describe_weights(std::string_view unit, std::span<const Parameter> parameters, int rank,
                            int ranks, const WeightRecipes& recipes);

/// The messages of an unshard. It has no chunk if there is nothing to send. Its table is the same
/// for every `chunk_bytes` from kAmpleSlot a rank on.
GatherBatch lay_out_weights(std::span<const TensorSpec> items, const AmaxEntries& entries,
                            int ranks, std::size_t chunk_bytes = kOneChunk);

}  // namespace fp8comm::detail
