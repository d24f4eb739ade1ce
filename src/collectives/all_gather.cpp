#include "src/collectives/all_gather.hpp"

#include "src/collectives/items.hpp"

namespace fp8comm {
namespace detail {
namespace {

constexpr std::string_view kAllGather = "all_gather";

void add_item(CallSpec& call, const GatherItem& item, int rank, int size) {
  const Shape& whole = shape_of(item.whole);
  // A whole of no dimensions is left for divide() to refuse.
  const int dim = whole.empty() ? 0 : resolve_dim(item.dim, whole);
  TensorSpec spec = divide(whole, dim, item.sizes, size, {"the whole"});
  const Shape expected = shard_shape(whole, dim, item.sizes, rank, size);
  FP8COMM_REQUIRE(shape_of(item.shard) == expected,
                  "the shard has shape {}, but rank {}'s part of {} along dim {} has shape {}",
                  describe(shape_of(item.shard)), rank, describe(whole), dim, describe(expected));
  set_operands(spec, call.items.size(), item.shard, item.whole, item.recipe, "the shard",
               "the whole");
  spec.overflows = item.overflows;
  FP8COMM_REQUIRE(spec.input.dtype || spec.output.dtype || spec.cuts().empty(),
                  "the shards' {} scale groups do not line up with the whole's along dim {}; "
                  "gather into a wide dtype, or gather the unquantized shards",
                  name(spec.recipe.scaling), item.dim);
  call.original_bytes += numel(expected) * spec.original_width();
  call.items.push_back(std::move(spec));
}

}  // namespace

Work all_gather(Communicator::Impl& group, std::span<const GatherItem> items, Stream stream,
                float* amax) {
  const int rank = group.rank();
  TensorChecker checker(kAllGather, stream);
  CallKey key(kAllGather, amax != nullptr);
  for (const auto& [shard, whole, recipe, dim, sizes, overflows] : items)
    key.add(shard, whole, recipe, dim, sizes, overflows);
  PreparedCall& call = group.cache().find(key, [&] {
    const Address to = amax != nullptr ? Address{Buffer::held} : Address{};
    PreparedCall made{{kAllGather}, [to](PlanBuilder& plan, const CallSpec& spec) {
                        plan_gather(plan, spec, to);
                      }};
    checker.check_items(items.size(),
                        [&](std::size_t i) { add_item(made.spec, items[i], rank, group.size()); });
    return made;
  });

  Bindings bindings{.held = {reinterpret_cast<std::byte*>(amax)}};
  bindings.tensors.reserve(4 * items.size());
  checker.check_items(items.size(), [&](std::size_t i) {
    const TensorPointers shard = pointers_of(items[i].shard);
    const TensorPointers whole = pointers_of(items[i].whole);
    checker.add_either(items[i].whole, TensorChecker::kWrite, "whole");
    if (!is_in_place(shard.data, whole.data, call.spec.items[i], rank))
      checker.add_either(items[i].shard, TensorChecker::kRead, "shard");
    bindings.add(shard, whole);
  });
  return group.execute(call, std::move(bindings), stream);
}

}  // namespace detail

Work Communicator::all_gather(std::span<const GatherItem> items, Stream stream) {
  return detail::all_gather(impl(), items, stream);
}

}  // namespace fp8comm
