// Reduce-scatter, all-reduce and reduce, which differ in their slices and in who gets the result.

#include <algorithm>

#include "src/collectives/all_reduce_slices.hpp"
#include "src/collectives/reducer.hpp"
#include "src/collectives/wire_table.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace detail {
namespace {

struct Request {
  std::string_view name;
  Reduction::Kind kind;
  ReduceOp op;
  int root = 0;
};

Sharding check_item(const Request& request, const ReduceItem& item, std::size_t number, int rank,
                    int size) {
  const Shape& shape = item.input.shape;
  numel(shape);
  const bool receives = request.kind != Reduction::kRoot || rank == request.root;
  Output output = item.output;
  if (!receives) std::get<Tensor>(output).dtype = item.input.dtype;
  const Encoding encoding =
      choose_encoding(item.input, output, item.recipe, "the input", "the output");
  if (!item.recipe) require_reducible(encoding.dtype, request.op);
  FP8COMM_REQUIRE(!item.recipe || request.op == ReduceOp::sum || request.op == ReduceOp::avg,
                  "op is {}; with a recipe it takes sum or avg", name(request.op));
  FP8COMM_REQUIRE(item.sizes.empty() || request.kind == Reduction::kScatter,
                  "sizes is given, but only a reduce-scatter takes it");

  Sharding sharding = request.kind == Reduction::kScatter
                          ? divide(shape, 0, item.sizes, size, {"the input"})
                      : request.kind == Reduction::kAll
                          ? spread(cuttable(shape, encoding), number, size)
                          : give_to_root(cuttable(shape, encoding).whole, request.root, size);
  static_cast<Encoding&>(sharding) = encoding;
  const Shape expected =
      request.kind == Reduction::kScatter ? shard_shape(shape, 0, item.sizes, rank, size) : shape;
  FP8COMM_REQUIRE(!receives || item.output.shape == expected,
                  "the output has shape {}, but rank {}'s result has shape {}",
                  describe(item.output.shape), rank, describe(expected));
  return sharding;
}

/// The items of a call, by who reduces them.
struct Sorted {
  Slices quantized;
  Slices plain;
  std::vector<Reduction> native;
  std::vector<Sharding> all;
  std::size_t original_bytes = 0;
  std::size_t native_bytes = 0;
};

Sorted sort_items(const Communicator::Impl& communicator, const Request& request,
                  std::span<const ReduceItem> items, Stream stream) {
  const Transport& transport = communicator.transport();
  const int rank = transport.rank();
  const int size = transport.size();
  require_rank(request.root, size, request.name, "root");
  Sorted sorted;
  HeaderMaker header(hash_of(*communicator.options().chunk_bytes,
                             communicator.options().ranks_per_node.value_or(0), request.kind,
                             request.op));
  const bool any_quantized =
      std::ranges::any_of(items, [](const ReduceItem& item) { return item.recipe.has_value(); });
  TensorChecker checker(request.name, stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const auto& [input, output, recipe, sizes] = items[i];
    const Sharding& sharding =
        sorted.all.emplace_back(check_item(request, items[i], i, rank, size));
    const End from{input.data, nullptr, input.dtype};
    const End to{output.data, nullptr, output.dtype};
    const bool receives = request.kind != Reduction::kRoot || rank == request.root;
    const bool in_place =
        receives && (request.kind == Reduction::kScatter
                         ? is_in_place(to, from, sharding, rank)
                         : input.data == output.data && input.dtype == output.dtype);
    checker.add(input, in_place ? TensorChecker::kWrite : TensorChecker::kRead, "input");
    if (receives && !in_place) checker.add(output, TensorChecker::kWrite, "output");

    const std::int64_t count = numel(input.shape);
    const std::int64_t own = volume(sharding.box_of(rank).extent);
    const std::size_t bytes =
        (request.kind == Reduction::kAll ? count : count - own) * size_of(input.dtype);
    sorted.original_bytes += bytes;
    const bool even = std::ranges::adjacent_find(sizes, std::not_equal_to()) == sizes.end();
    const bool rides_along = any_quantized && is_wide(input.dtype);
    if (!rides_along && size > 1 && count > 0 && even &&
        may_reduce_natively(input.dtype, request.op) &&
        transport.reduces(input.dtype, request.op)) {
      sorted.native.push_back(
          {request.kind, input.data, receives ? output.data : nullptr,
           static_cast<std::size_t>(request.kind == Reduction::kScatter ? own : count), input.dtype,
           request.op, request.root});
      sorted.native_bytes += bytes;
      return;
    }
    Slices& slices = rides_along ? sorted.quantized : sorted.plain;
    slices.shardings.push_back(sharding);
    slices.inputs.push_back(from);
    slices.outputs.push_back(to);
    header.add(sharding, input.shape, sharding.bounds);
    // A slice's owner decides for all ranks what overflows.
    if (request.kind == Reduction::kAll) header.add_name(name(output.dtype));
  });
  sorted.quantized.header = header.header();
  return sorted;
}

Work run(Communicator::Impl& communicator, const Request& request,
         std::span<const ReduceItem> items, Stream stream) {
  Sorted sorted = sort_items(communicator, request, items, stream);
  const int divisor = request.op == ReduceOp::avg ? communicator.transport().size() : 1;
  const ReduceRule rule{request.op, static_cast<float>(divisor), request.kind == Reduction::kAll};
  Reducer quantized(communicator, request.name, stream, std::move(sorted.quantized), rule);
  Reducer plain(communicator, request.name, stream, std::move(sorted.plain), rule);

  const auto sign = [&](Signature& signature) {
    signature.set_root(request.root);
    signature.set_op(request.op);
    for (std::size_t i = 0; i < items.size(); ++i)
      signature.add(sorted.all[i], items[i].input.shape, sorted.all[i].bounds);
  };
  const auto body = [&](const Call& call, std::byte* workspace) {
    quantized.run(call, workspace);
    plain.run(call, workspace);
    communicator.reduce_natively(call, sorted.native, sorted.native_bytes);
    communicator.count_original(sorted.original_bytes);
  };
  return communicator.run(request.name, stream,
                          std::max(quantized.workspace_bytes(), plain.workspace_bytes()), sign,
                          body);
}

}  // namespace
}  // namespace detail

Work Communicator::reduce_scatter(std::span<const ReduceItem> items, ReduceOp op, Stream stream) {
  return detail::run(impl(), {"reduce_scatter", detail::Reduction::kScatter, op}, items, stream);
}

Work Communicator::all_reduce(std::span<const ReduceItem> items, ReduceOp op, Stream stream) {
  return detail::run(impl(), {"all_reduce", detail::Reduction::kAll, op}, items, stream);
}

Work Communicator::reduce(std::span<const ReduceItem> items, ReduceOp op, int root, Stream stream) {
  return detail::run(impl(), {"reduce", detail::Reduction::kRoot, op, root}, items, stream);
}

}  // namespace fp8comm
