// Gather and scatter, which are each other's inverse. Both are an all-to-all in which only the root
// receives, or only it sends.

#include "src/collectives/items.hpp"

namespace fp8comm {
namespace detail {
namespace {

struct Rooted {
  std::string_view name;
  bool gathers;
  ConstTensor shard;
  ConstTensor whole;
  int root;
  std::span<const std::int64_t> sizes;
};

CallSpec spec_of(const Rooted& call, int rank, int size) {
  FP8COMM_REQUIRE(!call.shard.shape.empty(), "the shard has no dimensions; give it shape [1]");
  TensorSpec shard = give_to_root({1, numel(call.shard.shape), 1, 1}, call.root, size);
  TensorSpec whole = give_to_root({1, 0, 1, 1}, call.root, size);
  if (rank == call.root) {
    whole = divide(call.whole.shape, 0, call.sizes, size, {"the whole"});
    const Shape expected = shard_shape(call.whole.shape, 0, call.sizes, rank, size);
    FP8COMM_REQUIRE(call.shard.shape == expected && call.shard.dtype == call.whole.dtype,
                    "the shard is {} {}, but the root's part of the whole is {} {}",
                    name(call.shard.dtype), describe(call.shard.shape), name(call.whole.dtype),
                    describe(expected));
  }
  for (TensorSpec* spec : {&shard, &whole}) {
    set_operands(*spec, 0, call.shard, Tensor{.dtype = call.shard.dtype}, {}, "", "");
    spec->shape.assign(call.shard.shape.begin() + 1, call.shard.shape.end());
  }
  const TensorSpec& sent = call.gathers ? shard : whole;
  return {.operation = call.name,
          .items = {sent},
          .received = {call.gathers ? whole : shard},
          .root = call.root,
          .original_bytes =
              (volume(sent.whole) - volume(sent.box_of(rank).extent)) * size_of(sent.dtype)};
}

Work run(Communicator::Impl& group, const Rooted& rooted, Stream stream) {
  const auto& [name, gathers, shard, whole, root, sizes] = rooted;
  require_rank(root, group.size(), name, "root");
  TensorChecker checker(name, stream);
  PreparedCall& call = group.cache().find(CallKey(name, shard, whole, root, sizes), [&] {
    PreparedCall made{
        {}, [](PlanBuilder& plan, const CallSpec& spec) { plan_all_to_all(plan, spec, false); }};
    checker.check_one([&] { made.spec = spec_of(rooted, group.rank(), group.size()); });
    return made;
  });

  const ConstTensor& input = gathers ? shard : whole;
  const ConstTensor& output = gathers ? whole : shard;
  checker.check_one([&] {
    checker.add(rooted.shard, rooted.gathers ? TensorChecker::kRead : TensorChecker::kWrite,
                "shard");
    if (group.rank() != rooted.root) return;
    checker.add(rooted.whole, rooted.gathers ? TensorChecker::kWrite : TensorChecker::kRead,
                "whole");
  });
  Bindings bindings;
  bindings.add({input.data}, {output.data});
  return group.execute(call, std::move(bindings), stream);
}

}  // namespace
}  // namespace detail

Work Communicator::gather(const ConstTensor& shard, const Tensor& whole, int root, Stream stream,
                          std::span<const std::int64_t> sizes) {
  return detail::run(impl(), {"gather", true, shard, whole, root, sizes}, stream);
}

Work Communicator::scatter(const ConstTensor& whole, const Tensor& shard, int root, Stream stream,
                           std::span<const std::int64_t> sizes) {
  return detail::run(impl(), {"scatter", false, shard, whole, root, sizes}, stream);
}

}  // namespace fp8comm
