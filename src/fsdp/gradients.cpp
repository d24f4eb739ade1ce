#include "src/fsdp/gradients.hpp"

#include "src/plan/pieces.hpp"
#include "src/plan/planners.hpp"

namespace fp8comm::detail {
namespace {

/// Sums read dense slices, so those of a gradient that is divided along a later dim are copied.
/// Returns the items with their inputs at those copies.
std::vector<TensorSpec> stage_slices(PlanBuilder& plan, std::vector<TensorSpec> items) {
  const int ranks = plan.topology().ranks();
  step::Pack copies{.is_message = false};
  Address next{Buffer::staging};
  for (TensorSpec& item : items) {
    if (item.input.slice_stride != 0 || item.has_dense_shards()) continue;
    const DType dtype = item.input.dtype.value_or(item.dtype);
    const std::size_t stride = aligned(volume(item.box_of(0).extent) * size_of(dtype));
    for (int rank = 0; rank < ranks && volume(item.box_of(rank).extent) > 0; ++rank) {
      copies.pieces.push_back(copy_at(item.input.data, dtype, item.whole, item.box_of(rank)));
      copies.pieces.back().codes = next + rank * stride;
    }
    item.input = {next, dtype, stride};
    next = next + ranks * stride;
  }
  plan.reserve(Buffer::staging, next.offset);
  plan.add(std::move(copies));
  return items;
}

}  // namespace

PreparedCall& prepare_gradients(Communicator::Impl& communicator,
                                std::span<const Gradient> gradients,
                                const std::optional<Recipe>& recipe, const GradientEnding& ending) {
  static constexpr std::string_view kName = "reduce_gradients";
  std::vector<std::size_t> zeroed_bytes;
  for (const Tensor& shard : ending.zeroed)
    zeroed_bytes.push_back(numel(shard.shape) * size_of(shard.dtype));
  CallKey key(kName, recipe, bits_of(ending.divisor), ending.accumulate, zeroed_bytes);
  std::vector<Route> routes;
  for (const Gradient& each : gradients) {
    const Route& route =
        routes.emplace_back(gradient_route(*each.parameter, each.whole_dtype, recipe));
    key.add(each.shape, each.parameter->dim, each.whole_dtype, each.shard_dtype, each.slice_stride,
            route.quantized, route.fallback);
  }

  return communicator.cache().find(key, [&] {
    CallSpec spec{.operation = kName, .divisor = ending.divisor, .always_has_header = true};
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      const Gradient& each = gradients[i];
      TensorSpec& item = spec.items.emplace_back(
          shard_parameter(each.shape, each.parameter->dim, communicator.size()));
      item.encode(encoding_of(routes[i], each.whole_dtype, recipe));
      item.input = {input_of(i), each.whole_dtype, each.slice_stride};
      item.output = {output_of(i), each.shard_dtype};
      const std::int64_t own = volume(item.box_of(communicator.rank()).extent);
      spec.original_bytes += (numel(each.shape) - own) * size_of(each.whole_dtype);
      if (!routes[i].fallback.empty()) ++spec.fallbacks[routes[i].fallback];
    }
    const ReduceRule rule{.divisor = ending.divisor, .accumulates = ending.accumulate};
    return PreparedCall{std::move(spec),
                        [rule, zeroed_bytes](PlanBuilder& plan, const CallSpec& call) {
                          for (std::uint32_t i = 0; i < zeroed_bytes.size(); ++i)
                            plan.add(step::Fill{{Buffer::held, i}, zeroed_bytes[i]});
                          plan_reduction(plan, stage_slices(plan, call.items), rule);
                        }};
  });
}

Work scatter_gradients(Communicator::Impl& communicator, std::string_view unit,
                       std::span<const Gradient> gradients, const std::optional<Recipe>& recipe,
                       const GradientEnding& ending, Stream stream) {
  Bindings bindings{.tag = hash_of_text(unit)};
  for (const Gradient& gradient : gradients) {
    bindings.add({gradient.whole}, {gradient.shard});
    // Ranks may have left out different parameters of one shape.
    bindings.tag = hash_of(bindings.tag, hash_of_text(gradient.parameter->name));
  }
  for (const Tensor& shard : ending.zeroed)
    bindings.held.push_back(static_cast<std::byte*>(shard.data));
  return communicator.execute(prepare_gradients(communicator, gradients, recipe, ending),
                              std::move(bindings), stream);
}

}  // namespace fp8comm::detail
