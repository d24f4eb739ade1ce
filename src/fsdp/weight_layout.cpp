#include "src/fsdp/weight_layout.hpp"

#include <algorithm>

#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

void require_sendable_unquantized(const Parameter& parameter) {
  const DType from = parameter.shard_dtype;
  const DType to = parameter.dtype;
  FP8COMM_REQUIRE(from == to || (from == DType::f32 && is_wide(to)) || numel(parameter.shape) == 0,
                  "it travels unquantized from {} to {}; the two must be equal, or f32 and a "
                  "16-bit float",
                  name(from), name(to));
}

bool has_one_scale(const TensorSpec& item) {
  return item.source == Source::quantize && has_one_group(item.recipe.scaling);
}

/// Parameters with the same amax_peers get neighbouring entries. Every parameter gets one, since
/// those peers may hold other shapes, and so quantize other parameters.
AmaxEntries number_entries(std::span<const Parameter> parameters) {
  using Shared = AmaxEntries::Shared;
  AmaxEntries entries;
  std::vector<std::vector<Communicator::Impl*>> groups;
  for (const Parameter& parameter : parameters) {
    auto& own = groups.emplace_back();
    for (const Communicator* peer : parameter.amax_peers)
      own.push_back(&Communicator::Impl::of(*peer));
    if (std::ranges::find(entries.shared, own, &Shared::groups) == entries.shared.end())
      entries.shared.push_back({own});
  }
  entries.of_parameter.resize(parameters.size());
  std::int64_t count = 0;
  for (Shared& run : entries.shared) {
    run.first = count;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (groups[i] == run.groups) entries.of_parameter[i] = count++;
    }
    run.count = count - run.first;
  }
  std::erase_if(entries.shared, [](const Shared& run) { return run.groups.empty(); });
  return entries;
}

}  // namespace

GatherBatch lay_out_weights(std::span<const TensorSpec> items, const AmaxEntries& entries,
                            int ranks, std::size_t chunk_bytes) {
  std::vector<GatherBatch> batches = lay_out_gather(items, ranks, chunk_bytes, true, true);
  GatherBatch batch = batches.empty() ? GatherBatch{} : std::move(batches.front());
  const std::int64_t count = std::ssize(entries.of_parameter);
  if (count == 0) return batch;

  bool has_others = false;
  const auto renumber = [&](std::vector<Part>& parts) {
    for (Part& part : parts) {
      if (part.amax == kNoAmax) continue;
      const bool is_entry = has_one_scale(items[part.item]);
      part.amax = is_entry ? entries.of_parameter[part.item] : count + part.amax;
      has_others |= !is_entry;
    }
  };
  renumber(batch.measured);
  for (ChunkLayout& chunk : batch.chunks) renumber(chunk.parts);
  batch.spans_ranks |= std::ranges::any_of(items, has_one_scale);
  const bool has_table = batch.spans_ranks || has_others || !entries.shared.empty();
  batch.table_bytes =
      has_table ? aligned(count * sizeof(float)) + (has_others ? batch.table_bytes : 0) : 0;
  return batch;
}

WeightSpec describe_weights(std::string_view unit, std::span<const Parameter> parameters, int rank,
                            int ranks, const WeightRecipes& recipes) {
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
  CallSpec call{.operation = "unshard", .always_has_header = true};
  std::size_t bytes = 0;
  for (const Parameter& parameter : parameters) {
    in_unit(unit, &parameter, [&] {
      TensorSpec item = shard_parameter(parameter.shape, parameter.dim, ranks);
      bytes += numel(parameter.shape) * size_of(parameter.dtype);
      FP8COMM_REQUIRE(bytes <= limits::kCallBytes,
                      "with it, the unit's parameters have {} bytes; the limit is {}", bytes,
                      limits::kCallBytes);
      const std::optional<Recipe>& recipe = parameter.keep_fp8 ? recipes.kept : recipes.decoded;
      const Route route = weight_route(parameter, recipe);
      if (!route.quantized) require_sendable_unquantized(parameter);
      FP8COMM_REQUIRE(std::ranges::count(parameter.amax_peers, nullptr) == 0,
                      "one of its amax_peers is null");
      item.encode(encoding_of(route, parameter.dtype, recipe));
      item.input = {input_of(call.items.size()), parameter.shard_dtype};
      item.output = {output_of(call.items.size())};
      if (!parameter.keep_fp8) item.output.dtype = parameter.dtype;
      call.original_bytes += volume(item.box_of(rank).extent) * size_of(parameter.dtype);
      if (!route.fallback.empty()) ++call.fallbacks[route.fallback];
      call.items.push_back(std::move(item));
    });
  }
  return {std::move(call), has_entries ? number_entries(parameters) : AmaxEntries{}};
}

}  // namespace fp8comm::detail
