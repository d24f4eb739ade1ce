#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "src/collectives/gather_plan.hpp"
#include "src/fsdp/layout.hpp"

namespace fp8comm::detail {

struct WeightRecipes {
  std::optional<Recipe> decoded;
  std::optional<Recipe> kept;  ///< For the parameters with keep_fp8.
};

/// The one message of a unit's unshard, as plain data that all ranks work out alike.
struct WeightPlan {
  /// Entries of the table of magnitudes that further groups share.
  struct Peers {
    std::vector<Communicator::Impl*> groups;
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  std::vector<Route> routes;
  std::vector<Sharding> items;
  Round round;
  std::optional<GatherLayout> layout;  ///< Of the round's chunk, if there is anything to send.
  /// If a recipe has `tensor` scaling, each parameter's entry in the table of magnitudes.
  std::vector<std::int64_t> entries;
  std::vector<Peers> peers;
};

/// Throws InvalidArgument, which names the unit and the parameter.
WeightPlan plan_weights(std::string_view unit, std::span<const Parameter> parameters, int ranks,
                        const WeightRecipes& recipes);

}  // namespace fp8comm::detail
