
#include "tests/collectives/reduce_check.hpp"
#include "tests/fsdp/model.hpp"

namespace fp8comm::test {
namespace {

class UnitGradients : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(UnitGradients);

using Gradients = std::vector<std::optional<ConstTensor>>;

/// Empty values stand for no gradient.
void reduce_values(fsdp::Unit& unit, const Model& model, const std::vector<Floats>& values,
                   const fsdp::GradientOptions& options, Stream stream) {
  std::vector<Buffer> buffers;
  Gradients gradients(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const fsdp::Parameter& parameter = model.parameters[i];
    buffers.emplace_back(stream, oracle::store(values[i], parameter.dtype));
    if (!values[i].empty()) gradients[i] = {buffers[i].data(), parameter.dtype, parameter.shape};
  }
  unit.reduce_gradients(gradients, options, stream).wait();
}

void check_random_gradients(Communicator& communicator, Stream stream) {
  const int rank = communicator.rank();
  Sampler sampler(43);
  for (int round = 0; round < 5; ++round) {
    const Model model = random_model(sampler, 4);
    fsdp::Unit unit(communicator, "layer", model.parameters, model.recipes, stream);
    for (const bool accumulate : {false, true}) {
      const ReduceOp op = sampler.below(2) == 0 ? ReduceOp::sum : ReduceOp::avg;
      std::vector<Floats> own;
      std::vector<Floats> expected;
      for (const fsdp::Parameter& parameter : model.parameters) {
        std::vector<Floats> slices;
        for (int sender = 0; sender < communicator.size(); ++sender) {
          const Floats whole =
              oracle::load(oracle::store(sampler.normal(numel(parameter.shape)), parameter.dtype),
                           parameter.dtype);
          if (sender == rank) own.push_back(whole);
          slices.push_back(shard_of(whole, parameter, rank, communicator.size()).first);
        }
        const Tensor shard = unit.gradient(parameter.name);
        EXPECT_EQ(shard.shape, shard_of({}, parameter, rank, communicator.size()).second);
        const Wire wire = is_quantized(parameter, parameter.dtype, model.recipes.grads)
                              ? Wire(*model.recipes.grads)
                              : Wire(parameter.dtype);
        Floats& sum =
            expected.emplace_back(sum_at(rank, slices, shard.shape, wire, op, communicator));
        const Floats before = read(shard, stream);
        for (std::size_t i = 0; accumulate && i < sum.size(); ++i) sum[i] += before[i];
      }
      reduce_values(unit, model, own, {op, accumulate}, stream);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        const fsdp::Parameter& parameter = model.parameters[i];
        const Tensor shard = unit.gradient(parameter.name);
        EXPECT_TRUE(same(oracle::store(read(shard, stream), shard.dtype),
                         oracle::store(expected[i], shard.dtype)))
            << describe(parameter.shape, *model.recipes.grads) << " dim " << parameter.dim;
      }
    }
  }
}

TEST_P(UnitGradients, RandomGradientsEqualTheOracle) { each_rank(check_random_gradients); }

TEST_P(UnitGradients, RandomGradientsEqualTheOracleInChunksAndAcrossNodes) {
  each_new_rank({.timeout = std::chrono::seconds(30),
                 .chunk_bytes = kSmallChunk,
                 .ranks_per_node = 2,
                 .deterministic = true},
                check_random_gradients);
}

TEST_P(UnitGradients, ASmallGradientSurvivesBesideALargeOneInOneCollective) {
  each_rank([](Communicator& communicator, Stream stream) {
    Model model{.recipes = {Recipe{}, Recipe{Scaling::tensor}}};
    const std::vector values = {Floats(200, 1), Floats(56, 1e-6F), Floats(56, 3)};
    for (const Shape& shape : {Shape{10, 20}, Shape{8, 7}, Shape{56}})
      model.add(shape).dtype = DType::f32;
    fsdp::Unit unit = model.make_unit(communicator, stream);
    Stats before = communicator.stats();
    reduce_values(unit, model, values, {}, stream);
    Stats after = communicator.stats();
    for (int i = 0; i < 3; ++i) {
      for (const float value : read(unit.gradient(std::to_string(i)), stream))
        EXPECT_FLOAT_EQ(value, values[i][0]);
    }
    EXPECT_EQ(after.collectives - before.collectives, communicator.size() > 1);
    EXPECT_EQ(after.fallbacks["vector"] - before.fallbacks["vector"], communicator.size() > 1);
  });
}

TEST_P(UnitGradients, MicrobatchesAddUpInBorrowedMemoryAndAnAbsentOneIsZero) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Buffer borrowed(stream, std::size_t{32} * 4, 4);
    const std::int64_t count = 32 * std::int64_t{communicator.size()};
    Model model;
    model.add({communicator.size(), 32}).gradient = borrowed.data();
    model.add({communicator.size(), 32}).role = fsdp::Role::frozen;
    fsdp::Unit unit = model.make_unit(communicator, stream);
    for (const float value : {7.0F, 14.0F, 28.0F})
      reduce_values(unit, model, {Floats(count, value), {}}, {.accumulate = value > 7}, stream);
    reduce_values(unit, model, {{}, {}}, {.accumulate = true}, stream);
    EXPECT_EQ(oracle::load(borrowed.read(), DType::f32), Floats(32, 49));
    const Stats before = communicator.stats();
    reduce_values(unit, model, {{}, {}}, {}, stream);
    EXPECT_EQ(oracle::load(borrowed.read(), DType::f32), Floats(32, 0));
    EXPECT_EQ(communicator.stats().wire_bytes, before.wire_bytes);
  });
}

TEST_P(UnitGradients, ASumBeyondF32IsFiniteOnceItIsAccumulated) {
  each_new_rank({.ranks_per_node = 2}, [](Communicator& communicator, Stream stream) {
    const std::int64_t count = 32 * std::int64_t{communicator.size()};
    Model model;
    model.add({communicator.size(), 32}).dtype = DType::f32;
    model.add({count}).dtype = DType::f32;
    fsdp::Unit unit = model.make_unit(communicator, stream);
    const auto add = [&](float value, const fsdp::GradientOptions& options) {
      reduce_values(unit, model, std::vector(2, Floats(count, value)), options, stream);
    };
    add(-0x1.Cp127F, {ReduceOp::avg, false});
    // The ranks' sum is 1.75 x 2^128.
    add(communicator.rank() < 2 ? 0x1.Cp127F : 0, {ReduceOp::sum, true});
    const Floats expected(32, communicator.size() > 1 ? 0x1.Cp127F : 0);
    for (const char* name : {"0", "1"}) EXPECT_EQ(read(unit.gradient(name), stream), expected);
  });
}

TEST(LocalUnit, RanksThatLeaveOutDifferentGradientsGetAMismatch) {
  Model model;
  model.add({2, 32});
  model.add({2, 32});
  on_threads(2, [&](Communicator& communicator) {
    fsdp::Unit unit = model.make_unit(communicator, {});
    std::vector<Floats> values(2);
    values[communicator.rank()] = pattern(64);
    EXPECT_TRUE(
        throws<Mismatch>("reduce_gradients", [&] { reduce_values(unit, model, values, {}, {}); }));
  });
}

TEST(LocalUnit, BadGradientsAreRefusedAndChangeNothing) {
  std::vector<Communicator> alone = make_thread_communicators(1);
  Model model;
  model.add({2, 4});
  model.add({2, 4}).role = fsdp::Role::frozen;
  fsdp::Unit unit = model.make_unit(alone[0], {});
  reduce_values(unit, model, {pattern(8), {}}, {}, {});
  const Floats values(8);
  const ConstTensor good{values.data(), DType::f32, {2, 4}};
  const auto refused = [&](const std::string& text, const Gradients& gradients,
                           ReduceOp op = ReduceOp::avg) {
    return throws<InvalidArgument>(text, [&] { unit.reduce_gradients(gradients, {op}, {}); });
  };
  EXPECT_TRUE(refused("unit 'layer': reduce_gradients is given 1 entries", {good}));
  EXPECT_TRUE(refused("'1' has a gradient, but is not trained", {std::nullopt, good}));
  EXPECT_TRUE(refused("sum or avg", {good, std::nullopt}, ReduceOp::max));
  EXPECT_TRUE(refused("its gradient [8]", {ConstTensor{good.data, DType::f32, {8}}, std::nullopt}));
  EXPECT_TRUE(refused("i32", {ConstTensor{good.data, DType::i32, {2, 4}}, std::nullopt}));
  EXPECT_TRUE(refused("null", {ConstTensor{nullptr, DType::f32, {2, 4}}, std::nullopt}));
  EXPECT_TRUE(refused("overlaps", {unit.gradient("0"), std::nullopt}));
  EXPECT_TRUE(throws<InvalidArgument>("no gradient", [&] { std::ignore = unit.gradient("1"); }));
  EXPECT_EQ(read(unit.gradient("0"), {}), pattern(8));
}

}  // namespace
}  // namespace fp8comm::test
