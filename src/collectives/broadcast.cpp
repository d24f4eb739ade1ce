#include "src/collectives/items.hpp"

namespace fp8comm {

Work Communicator::broadcast(std::span<const BroadcastItem> items, int root, Stream stream) {
  using namespace detail;
  static constexpr std::string_view kName = "broadcast";
  require_rank(root, size(), kName, "root");
  TensorChecker checker(kName, stream);
  CallKey key(kName, root);
  for (const auto& [tensor, recipe] : items) key.add(tensor, recipe);
  PreparedCall& call = impl().cache().find(key, [&] {
    PreparedCall made{{.operation = kName, .root = root},
                      [](PlanBuilder& plan, const CallSpec& spec) { plan_gather(plan, spec); }};
    checker.check_items(items.size(), [&](std::size_t i) {
      const Output& tensor = items[i].tensor;
      const std::int64_t count = numel(shape_of(tensor));
      TensorSpec& spec =
          made.spec.items.emplace_back(give_to_root(extent_of(shape_of(tensor)), root, size()));
      spec.shape = shape_of(tensor);
      set_operands(spec, i, std::visit([](const auto& held) { return Input(held); }, tensor),
                   tensor, items[i].recipe, "the tensor", "the tensor");
      if (rank() == root) made.spec.original_bytes += count * spec.original_width();
    });
    return made;
  });

  Bindings bindings;
  checker.check_items(items.size(), [&](std::size_t i) {
    checker.add_either(items[i].tensor, TensorChecker::kWrite, "tensor");
    bindings.add(pointers_of(items[i].tensor), pointers_of(items[i].tensor));
  });
  return impl().execute(call, std::move(bindings), stream);
}

}  // namespace fp8comm
