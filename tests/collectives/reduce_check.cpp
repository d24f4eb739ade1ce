#include "tests/collectives/reduce_check.hpp"

#include <cmath>
#include <map>
#include <numeric>

namespace fp8comm::test {
namespace {

Floats round_trip(const Floats& values, const Shape& shape, const Wire& wire) {
  if (std::holds_alternative<DType>(wire)) return values;
  const auto& recipe = std::get<Recipe>(wire);
  return oracle::load(
      oracle::dequantize(oracle::quantize(values, shape, recipe), shape, recipe, DType::f32),
      DType::f32);
}

void add(Floats& total, const Floats& term) {
  for (std::size_t i = 0; i < total.size(); ++i) total[i] += term[i];
}

Shape result_shape(const ReduceCase& c, Kind kind, const Communicator& communicator) {
  Shape shape = c.shape;
  if (kind == Kind::scatter)
    shape[0] = c.sizes.empty() ? shape[0] / communicator.size() : c.sizes[communicator.rank()];
  return shape;
}

void check_scatter(const ReduceCase& c, const Floats& actual, ReduceOp op,
                   const Communicator& communicator) {
  const Shape shape = result_shape(c, Kind::scatter, communicator);
  const std::int64_t row = numel(Shape(shape.begin() + 1, shape.end()));
  const std::int64_t skip =
      row * std::reduce(c.sizes.begin(), c.sizes.begin() + communicator.rank());
  std::vector<Floats> slices;
  slices.reserve(c.inputs.size());
  for (const Floats& input : c.inputs)
    slices.emplace_back(input.begin() + skip, input.begin() + skip + numel(shape));
  const Floats expected = sum_at(communicator.rank(), slices, shape, *c.recipe, op, communicator);
  EXPECT_TRUE(same(oracle::store(actual, c.output), oracle::store(expected, c.output)));
}

/// Who owns an element of an all-reduce is private, so each rank checks that the elements that it
/// would have formed so are, among all ranks, every one.
void check_whole(const ReduceCase& c, const Floats& actual, Kind kind, ReduceOp op,
                 Communicator& communicator, Stream stream) {
  const Scaling scaling = c.recipe->scaling;
  const Shape shape =
      scaling == Scaling::row || scaling == Scaling::tile ? c.shape : Shape{numel(c.shape)};
  Floats expected = sum_at(communicator.rank(), c.inputs, shape, *c.recipe, op, communicator);
  if (kind == Kind::all && communicator.size() > 1)
    expected = round_trip(expected, shape, *c.recipe);
  expected = oracle::load(oracle::store(expected, c.output), c.output);
  if (kind == Kind::root) {
    EXPECT_TRUE(same(oracle::store(actual, c.output), oracle::store(expected, c.output)));
    return;
  }
  EXPECT_TRUE(same_everywhere(actual, communicator, stream));
  Bytes mine(actual.size());
  for (std::size_t i = 0; i < mine.size(); ++i) {
    mine[i] =
        actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i])) ? 1 : 0;
  }
  const Buffer marks(stream, mine);
  ReduceItem item;
  item.input = item.output = Tensor{marks.data(), DType::u8, {std::ssize(mine)}};
  communicator.all_reduce(item, ReduceOp::max, stream);
  EXPECT_TRUE(same(marks.read(), Bytes(mine.size(), 1)));
}

}  // namespace

Floats sum_at(int owner, const std::vector<Floats>& slices, const Shape& shape, const Wire& wire,
              ReduceOp op, const Communicator& communicator) {
  const auto first_rank_beside = [&](int rank) {
    int first = 0;
    while (communicator.node_of(first) != communicator.node_of(rank)) ++first;
    return first;
  };
  std::map<int, std::vector<int>> nodes;
  for (int rank = 0; rank < communicator.size(); ++rank)
    nodes[first_rank_beside(rank)].push_back(rank);
  const std::vector<int>& home = nodes[first_rank_beside(owner)];
  const auto place = std::ranges::find(home, owner) - home.begin();
  const auto add_node = [&](Floats& total, const std::vector<int>& ranks, int unquantized) {
    for (const int rank : ranks)
      add(total, rank == unquantized ? slices[rank] : round_trip(slices[rank], shape, wire));
  };
  Floats total(numel(shape), -0.0F);
  for (const auto& [node, ranks] : nodes) {
    if (ranks == home) {
      add_node(total, ranks, owner);
      continue;
    }
    Floats partial(total.size(), -0.0F);
    add_node(partial, ranks, ranks[place % ranks.size()]);
    add(total, round_trip(partial, shape, wire));
  }
  for (float& value : total)
    value /= op == ReduceOp::avg ? static_cast<float>(communicator.size()) : 1;
  return total;
}

ReduceCase reduce_case(const Communicator& communicator, const Shape& shape,
                       std::optional<Recipe> recipe, const std::function<Floats(int)>& make) {
  ReduceCase c{.shape = shape, .recipe = recipe};
  for (int rank = 0; rank < communicator.size(); ++rank) c.inputs.push_back(make(rank));
  return c;
}

ReduceCase random_reduce_case(Sampler& sampler, Kind kind, int ranks, std::int64_t most_elements) {
  ReduceCase c;
  do {  // The oracle cannot know the slices that one scale would span.
    c.recipe = sampler.recipe();
  } while (kind == Kind::all && c.recipe->scaling == Scaling::tensor);
  c.shape = sampler.shape(c.recipe->scaling == Scaling::tile ? 2
                          : kind == Kind::scatter            ? 1
                                                             : 0,
                          most_elements);
  if (kind == Kind::scatter) c.sizes = sampler.sizes(c.shape[0], ranks);
  c.input = sampler.pick(kWideTypes);
  c.output = sampler.pick(kWideTypes);
  c.input_offset = sampler.offset(c.input);
  c.output_offset = sampler.offset(c.output);
  for (int rank = 0; rank < ranks; ++rank)
    c.inputs.push_back(sampler.values(numel(c.shape), c.input));
  return c;
}

std::vector<Floats> run_reductions(std::span<const ReduceCase> cases, Kind kind, ReduceOp op,
                                   Communicator& communicator, Stream stream) {
  const int root = communicator.size() - 1;
  const bool receives = kind != Kind::root || communicator.rank() == root;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  std::vector<ReduceItem> items(cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const ReduceCase& c = cases[i];
    const Shape shape = receives ? result_shape(c, kind, communicator) : Shape{0};
    inputs.emplace_back(stream, oracle::store(c.inputs[communicator.rank()], c.input),
                        c.input_offset);
    outputs.emplace_back(stream, numel(shape) * size_of(c.output), c.output_offset);
    items[i].input = {inputs[i].data(), c.input, c.shape};
    items[i].output = {outputs[i].data(), c.output, shape};
    items[i].recipe = c.recipe;
    items[i].sizes = c.sizes;
  }
  if (kind == Kind::scatter) communicator.reduce_scatter(items, op, stream).wait();
  if (kind == Kind::all) communicator.all_reduce(items, op, stream).wait();
  if (kind == Kind::root) communicator.reduce(items, op, root, stream).wait();
  std::vector<Floats> results(cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i)
    results[i] = oracle::load(outputs[i].read(), cases[i].output);
  return results;
}

void check_reductions(std::span<const ReduceCase> cases, Kind kind, ReduceOp op,
                      Communicator& communicator, Stream stream) {
  const std::vector<Floats> results = run_reductions(cases, kind, op, communicator, stream);
  if (kind == Kind::root && communicator.rank() != communicator.size() - 1) return;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(describe(cases[i].shape, *cases[i].recipe) + " kind " +
                 std::to_string(static_cast<int>(kind)));
    kind == Kind::scatter ? check_scatter(cases[i], results[i], op, communicator)
                          : check_whole(cases[i], results[i], kind, op, communicator, stream);
  }
}

testing::AssertionResult same_everywhere(const Floats& values, Communicator& communicator,
                                         Stream stream) {
  const Bytes own = oracle::store(values, DType::f32);
  const Buffer first(stream, own);
  BroadcastItem item;
  item.tensor = Tensor{first.data(), DType::u8, {std::ssize(own)}};
  communicator.broadcast(item, 0, stream);
  return same(own, first.read());
}

}  // namespace fp8comm::test
