#include "src/fsdp/weight_plan.hpp"

#include <algorithm>

#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

constexpr auto kOneChunk = static_cast<std::size_t>(kUnbounded);

void require_sendable_unquantized(const Parameter& parameter) {
  const DType from = parameter.shard_dtype;
  const DType to = parameter.dtype;
  FP8COMM_REQUIRE(from == to || (from == DType::f32 && is_wide(to)) || numel(parameter.shape) == 0,
                  "it travels unquantized from {} to {}; the two must be equal, or f32 and a "
                  "16-bit float",
                  name(from), name(to));
}

bool has_one_scale(const Sharding& item) {
  return item.source == Source::quantize && has_one_group(item.recipe.scaling);
}

/// Starts the table with an entry for every parameter, next to those with the same peers, since
/// peers may hold other shapes and so quantize other parameters. What the parameters of other
/// scalings need comes after.
void number_entries(WeightPlan& plan, std::span<const Parameter> parameters) {
  using Peers = WeightPlan::Peers;
  std::vector<std::vector<Communicator::Impl*>> groups;
  for (const Parameter& parameter : parameters) {
    auto& own = groups.emplace_back();
    for (const Communicator* peer : parameter.amax_peers)
      own.push_back(&Communicator::Impl::of(*peer));
    if (std::ranges::find(plan.peers, own, &Peers::groups) == plan.peers.end())
      plan.peers.push_back({own});
  }
  plan.entries.resize(parameters.size());
  std::int64_t count = 0;
  for (Peers& peers : plan.peers) {
    peers.first = count;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (groups[i] == peers.groups) plan.entries[i] = count++;
    }
    peers.count = count - peers.first;
  }
  std::erase_if(plan.peers, [](const Peers& peers) { return peers.groups.empty(); });

  Round& round = plan.round;
  bool has_others = false;
  const auto renumber = [&](std::vector<Part>& parts) {
    for (Part& part : parts) {
      if (part.amax == kNoAmax) continue;
      const bool is_entry = has_one_scale(plan.items[part.item]);
      part.amax = is_entry ? plan.entries[part.item] : count + part.amax;
      has_others |= !is_entry;
    }
  };
  renumber(round.measured);
  for (Chunk& chunk : round.chunks) renumber(chunk.parts);
  round.spans_ranks |= std::ranges::any_of(plan.items, has_one_scale);
  const bool has_table = round.spans_ranks || has_others || !plan.peers.empty();
  round.table_bytes =
      has_table ? aligned(count * sizeof(float)) + (has_others ? round.table_bytes : 0) : 0;
}

}  // namespace

WeightPlan plan_weights(std::string_view unit, std::span<const Parameter> parameters, int ranks,
                        const WeightRecipes& recipes) {
  bool has_entries = false;
  in_unit(unit, nullptr, [&] {
    FP8COMM_REQUIRE(parameters.size() <= limits::kItems, "it has {} parameters; the limit is {}",
                    parameters.size(), limits::kItems);
    for (const std::optional<Recipe>& recipe : {recipes.decoded, recipes.kept}) {
      if (!recipe) continue;
      require_valid(*recipe, {1, 1});
      FP8COMM_REQUIRE(!recipe->stochastic,
                      "the weights' recipe is stochastic, so backward would not see the weights "
                      "that forward saw; only gradients take that");
      has_entries |= has_one_group(recipe->scaling);
    }
  });
  WeightPlan plan;
  std::size_t bytes = 0;
  for (const Parameter& parameter : parameters) {
    in_unit(unit, &parameter, [&] {
      Sharding& item =
          plan.items.emplace_back(shard_parameter(parameter.shape, parameter.dim, ranks));
      bytes += numel(parameter.shape) * size_of(parameter.dtype);
      FP8COMM_REQUIRE(bytes <= limits::kCallBytes,
                      "with it, the unit's parameters have {} bytes; the limit is {}", bytes,
                      limits::kCallBytes);
      const std::optional<Recipe>& recipe = parameter.keep_fp8 ? recipes.kept : recipes.decoded;
      const Route& route = plan.routes.emplace_back(weight_route(parameter, recipe));
      if (!route.quantized) require_sendable_unquantized(parameter);
      FP8COMM_REQUIRE(std::ranges::count(parameter.amax_peers, nullptr) == 0,
                      "one of its amax_peers is null");
      static_cast<Encoding&>(item) = encoding_of(route, parameter.dtype, recipe);
    });
  }
  GatherPlan gather = plan_gather(plan.items, ranks, kOneChunk, true);
  if (!gather.rounds.empty()) {
    plan.round = std::move(gather.rounds.front());
    plan.layout.emplace(plan.round.chunks.front(), kOneChunk);
  }
  if (has_entries) number_entries(plan, parameters);
  return plan;
}

}  // namespace fp8comm::detail
