// Reduce-scatter, all-reduce and reduce, which differ in their slices and in who gets the result.

#include <algorithm>
#include <ranges>

#include "src/collectives/items.hpp"
#include "src/collectives/reduce_ops.hpp"
#include "src/plan/all_reduce_slices.hpp"

namespace fp8comm {
namespace detail {
namespace {

struct Request {
  std::string_view name;
  Reduction::Kind kind;
  ReduceOp op;
  int root = 0;

  [[nodiscard]] bool delivers_to(int rank) const {
    return kind != Reduction::kRoot || rank == root;
  }
};

/// What this rank would send of an item that stays in its own dtype.
std::size_t unquantized_bytes(const Request& request, const TensorSpec& item, int rank) {
  const std::int64_t kept = request.kind == Reduction::kAll ? 0 : volume(item.box_of(rank).extent);
  return (volume(item.whole) - kept) * size_of(*item.input.dtype);
}

void add_item(CallSpec& call, const Request& request, const ReduceItem& item, int rank, int size) {
  const Shape& shape = item.input.shape;
  numel(shape);
  Tensor output = item.output;
  if (!request.delivers_to(rank)) output.dtype = item.input.dtype;
  TensorSpec spec;
  set_operands(spec, call.items.size(), item.input, output, item.recipe, "the input", "the output");
  if (!item.recipe) require_reducible(spec.dtype, request.op);
  FP8COMM_REQUIRE(!item.recipe || request.op == ReduceOp::sum || request.op == ReduceOp::avg,
                  "op is {}; with a recipe it takes sum or avg", name(request.op));
  FP8COMM_REQUIRE(item.sizes.empty() || request.kind == Reduction::kScatter,
                  "sizes is given, but only a reduce-scatter takes it");

  TensorSpec slices = request.kind == Reduction::kScatter
                          ? divide(shape, 0, item.sizes, size, {"the input"})
                      : request.kind == Reduction::kAll
                          ? spread(cuttable(shape, spec), call.items.size(), size)
                          : give_to_root(cuttable(shape, spec).whole, request.root, size);
  spec.whole = slices.whole;
  spec.axis = slices.axis;
  spec.bounds = std::move(slices.bounds);
  spec.shape = shape;
  const Shape expected =
      request.kind == Reduction::kScatter ? shard_shape(shape, 0, item.sizes, rank, size) : shape;
  FP8COMM_REQUIRE(!request.delivers_to(rank) || output.shape == expected,
                  "the output has shape {}, but rank {}'s result has shape {}",
                  describe(output.shape), rank, describe(expected));
  call.original_bytes += unquantized_bytes(request, spec, rank);
  call.items.push_back(std::move(spec));
}

/// Whether the transport's own reduction can take an item, and gives what the library promises.
bool is_native(const Transport& transport, const Request& request, const TensorSpec& item) {
  const auto is_even = [&](int rank) { return item.box_of(rank).extent == item.box_of(0).extent; };
  return transport.size() > 1 && volume(item.whole) > 0 &&
         (request.kind != Reduction::kScatter ||
          std::ranges::all_of(std::views::iota(0, transport.size()), is_even)) &&
         may_reduce_natively(item.dtype, request.op) && transport.reduces(item.dtype, request.op);
}

/// Wide items share the message of any that are quantized. The others are plain.
void plan_call(PlanBuilder& plan, const CallSpec& call, const Transport& transport,
               const Request& request) {
  const int rank = transport.rank();
  const bool has_header = call.has_header();
  std::vector<TensorSpec> quantized;
  std::vector<TensorSpec> plain;
  transfer::Reductions native;
  for (const TensorSpec& item : call.items) {
    if (has_header && is_wide(*item.input.dtype)) {
      quantized.push_back(item);
    } else if (!is_native(transport, request, item)) {
      plain.push_back(item);
    } else {
      const Index received =
          request.kind == Reduction::kScatter ? item.box_of(rank).extent : item.whole;
      native.list.push_back(
          {{request.kind, nullptr, nullptr, static_cast<std::size_t>(volume(received)), item.dtype,
            request.op, request.root},
           item.input.data,
           request.delivers_to(rank) ? item.output.data : Address{}});
      native.bytes += unquantized_bytes(request, item, rank);
    }
  }
  plan_reduction(plan, quantized, {request.op, call.divisor, call.shares_results, true});
  plan_reduction(plan, plain, {request.op, call.divisor, call.shares_results, false});
  if (native.list.empty()) return;
  plan.begin_phase();
  plan.add(std::move(native));
}

Work run(Communicator::Impl& group, const Request& request, std::span<const ReduceItem> items,
         Stream stream) {
  const int rank = group.rank();
  require_rank(request.root, group.size(), request.name, "root");
  TensorChecker checker(request.name, stream);
  CallKey key(request.name, request.op, request.root);
  for (const auto& [input, output, recipe, sizes] : items) key.add(input, output, recipe, sizes);
  PreparedCall& call = group.cache().find(key, [&] {
    PreparedCall made{
        {.operation = request.name,
         .root = request.root,
         .op = request.op,
         .divisor = static_cast<float>(request.op == ReduceOp::avg ? group.size() : 1),
         .shares_results = request.kind == Reduction::kAll},
        [&transport = group.transport(), request](PlanBuilder& plan, const CallSpec& spec) {
          plan_call(plan, spec, transport, request);
        }};
    checker.check_items(items.size(), [&](std::size_t i) {
      add_item(made.spec, request, items[i], rank, group.size());
    });
    return made;
  });

  Bindings bindings;
  checker.check_items(items.size(), [&](std::size_t i) {
    const auto& [input, output, recipe, sizes] = items[i];
    const bool receives = request.delivers_to(rank);
    const bool in_place =
        receives && (request.kind == Reduction::kScatter
                         ? is_in_place(output.data, input.data, call.spec.items[i], rank)
                         : input.data == output.data && input.dtype == output.dtype);
    checker.add(input, in_place ? TensorChecker::kWrite : TensorChecker::kRead, "input");
    if (receives && !in_place) checker.add(output, TensorChecker::kWrite, "output");
    bindings.add({input.data}, {output.data});
  });
  return group.execute(call, std::move(bindings), stream);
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
