#include <algorithm>

#include "src/collectives/items.hpp"

namespace fp8comm {
namespace detail {
namespace {

constexpr std::string_view kAllToAll = "all_to_all";

void add_item(CallSpec& call, const AllToAllItem& item, int rank, int size) {
  const Shape& input = shape_of(item.input);
  const Shape& output = shape_of(item.output);
  TensorSpec sent = divide(input, 0, item.input_sizes, size, {"the input", "input_sizes"});
  TensorSpec received = divide(output, 0, item.output_sizes, size, {"the output", "output_sizes"});
  const Shape own = shard_shape(input, 0, item.input_sizes, rank, size);
  const Shape kept = shard_shape(output, 0, item.output_sizes, rank, size);
  FP8COMM_REQUIRE(
      own == kept,
      "rank {}'s own slice has shape {} in the input and {} in the output; they must be equal",
      rank, describe(own), describe(kept));
  for (TensorSpec* spec : {&sent, &received}) {
    set_operands(*spec, call.items.size(), item.input, item.output, item.recipe, "the input",
                 "the output");
  }
  received.overflows = item.overflows;
  sent.shape.erase(sent.shape.begin());  // Ranks agree only on the shape of a row.

  const bool shares_one_scale = group_extent(sent.recipe.scaling)[sent.axis] == kUnbounded;
  FP8COMM_REQUIRE(sent.input.dtype || shares_one_scale || sent.cuts().empty(),
                  "the slices cut the input's {} scale groups; use lengths that are whole groups, "
                  "or send it unquantized",
                  name(sent.recipe.scaling));
  FP8COMM_REQUIRE(received.output.dtype || received.cuts().empty(),
                  "the senders' {} scale groups do not line up with the output's; receive a wide "
                  "dtype, or use groups that lie within a slice",
                  name(sent.recipe.scaling));
  call.original_bytes += (numel(input) - numel(own)) * sent.original_width();
  call.items.push_back(std::move(sent));
  call.received.push_back(std::move(received));
}

}  // namespace
}  // namespace detail

Work Communicator::all_to_all(std::span<const AllToAllItem> items, Stream stream) {
  using namespace detail;
  TensorChecker checker(kAllToAll, stream);
  CallKey key(kAllToAll);
  for (const auto& [input, output, recipe, input_sizes, output_sizes, overflows] : items)
    key.add(input, output, recipe, input_sizes, output_sizes, overflows);
  PreparedCall& call = impl().cache().find(key, [&] {
    const bool equal = std::ranges::all_of(items, [](const AllToAllItem& item) {
      return item.input_sizes.empty() && item.output_sizes.empty();
    });
    PreparedCall made{{kAllToAll}, [equal](PlanBuilder& plan, const CallSpec& spec) {
                        plan_all_to_all(plan, spec, equal);
                      }};
    checker.check_items(items.size(),
                        [&](std::size_t i) { add_item(made.spec, items[i], rank(), size()); });
    return made;
  });

  Bindings bindings;
  checker.check_items(items.size(), [&](std::size_t i) {
    checker.add_either(items[i].input, TensorChecker::kRead, "input");
    checker.add_either(items[i].output, TensorChecker::kWrite, "output");
    bindings.add(pointers_of(items[i].input), pointers_of(items[i].output));
  });
  return impl().execute(call, std::move(bindings), stream);
}

}  // namespace fp8comm
