#include "tests/fsdp/model.hpp"

namespace fp8comm::test {
namespace {

class UnitWeights : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(UnitWeights);

TEST_P(UnitWeights, RandomUnitsEqualTheOracleInForwardAndBackward) {
  each_rank([](Communicator& communicator, Stream stream) {
    Sampler sampler(41);
    for (int round = 0; round < 12; ++round) {
      const Model model = random_model(sampler, 4);
      fsdp::Unit unit = model.make_unit(communicator, stream);
      const fsdp::Scales scales = unit.unshard(stream);
      model.check_weights(unit, stream);
      unit.reshard();
      unit.unshard(scales, stream);
      model.check_weights(unit, stream);
    }
  });
}

TEST_P(UnitWeights, AwkwardShapesWorkWithEveryScaling) {
  each_rank([](Communicator& communicator, Stream stream) {
    Sampler sampler(42);
    for (const Scaling scaling : kScalings) {
      Model model{.recipes = {Recipe{scaling}}};
      for (const Shape& shape : std::vector<Shape>{
               {896, 16}, {2, 130}, {0}, {0, 16}, {3, 0}, {7}, {3, 130, 40}, {9, 4, 3, 3}})
        model.add(shape, sampler.normal(numel(shape)));
      model.add({3, 130, 40}, sampler.normal(15600)).dim = 1;
      fsdp::Unit unit = model.make_unit(communicator, stream);
      unit.unshard(stream);
      model.check_weights(unit, stream);
    }
  });
}

TEST_P(UnitWeights, ManyParametersAreOneCollectiveWhateverTheChunkSize) {
  const auto body = [](Communicator& communicator, Stream stream) {
    Model model;
    for (int i = 0; i < 256; ++i) model.add({64, 64});
    fsdp::Unit unit = model.make_unit(communicator, stream);
    const Stats before = communicator.stats();
    unit.unshard(stream);
    EXPECT_EQ(communicator.stats().collectives - before.collectives, communicator.size() > 1);
    EXPECT_EQ(read(unit.weight("255", stream), stream), pattern(4096));
  };
  each_rank(body, kSmallChunk);
}

TEST_P(UnitWeights, WhatTravelsWideIsCountedByReasonInTheSameMessage) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::int64_t rows = 8 * std::int64_t{communicator.size()};
    Model model;
    model.add({rows, 128}).aliases = {"head"};
    model.add({rows});
    model.add({rows, 128}).exempt = true;
    model.add({rows, 128}).role = fsdp::Role::buffer;
    model.add({rows, 4});
    model.add({0});
    model.parameters.push_back({"ids", {rows, 2}, 0, DType::i64, DType::i64, fsdp::Role::frozen});
    fsdp::Unit unit(communicator, "layer", model.parameters, {}, stream);
    model.parameters.pop_back();
    model.load(unit, stream);

    Stats before = communicator.stats();
    unit.unshard(stream);
    Stats after = communicator.stats();
    model.check_weights(unit, stream);
    EXPECT_EQ(unit.weight("head", stream).data, unit.weight("0", stream).data);
    const std::uint64_t sends = communicator.size() > 1 ? 1 : 0;
    EXPECT_EQ(after.collectives - before.collectives, sends);
    const int wide = 16 + 2 * 2048 + 64 + 128;
    EXPECT_EQ(after.wire_bytes - before.wire_bytes, sends * (16 + 1024 + 32 + wide));
    EXPECT_EQ(after.original_bytes - before.original_bytes, sends * (2048 + wide));
    for (const char* reason : {"vector", "exempt", "buffer", "no_gain", "dtype"})
      EXPECT_EQ(after.fallbacks[reason] - before.fallbacks[reason], sends) << reason;
  });
}

TEST_P(UnitWeights, WithoutARecipeWeightsAreOnlyCast) {
  each_rank([](Communicator& communicator, Stream stream) {
    Model model{.recipes = {std::nullopt, std::nullopt}};
    model.add({37, 300}, Sampler(1).normal(11100));
    model.add({5, 67}, Sampler(2).normal(335)).dtype = DType::f16;
    fsdp::Unit unit = model.make_unit(communicator, stream);
    const Stats before = communicator.stats();
    unit.unshard(stream);
    model.check_weights(unit, stream);
    EXPECT_EQ(communicator.stats().fallbacks, before.fallbacks);
  });
}

TEST_P(UnitWeights, BorrowedShardsAreReadAsTheyAreNow) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Buffer shard(stream, std::size_t{4} * 16 * 4, 4);
    Model model{.recipes = {Recipe{Scaling::tensor}}};
    model.add({4 * std::int64_t{communicator.size()}, 16}).shard = shard.data();
    fsdp::Unit unit(communicator, "layer", model.parameters, model.recipes, stream);
    EXPECT_EQ(unit.shard("0").data, shard.data());
    for (const float value : {1.0F, 4.0F}) {
      write({shard.data(), DType::f32, {64}}, Floats(64, value), stream);
      unit.unshard(stream);
      EXPECT_EQ(read(unit.weight("0", stream), stream), Floats(model.values[0].size(), value));
      unit.reshard();
    }
  });
}

TEST_P(UnitWeights, OneScaleSpansTheAmaxPeersOfThoseThatHaveThem) {
  each_rank([](Communicator& peers, Stream stream) {
    std::vector<Communicator> alone = make_thread_communicators(1);
    const auto own = static_cast<float>(peers.rank() + 1);
    Model model{.recipes = {Recipe{Scaling::tensor}}};
    for (int i = 0; i < 3; ++i) model.add({2, 8}, Floats(16, 448 * own)).keep_fp8 = true;
    model.add({std::min(peers.rank(), 1), 8}).amax_peers = {&peers};  // Empty on rank 0 alone.
    model.parameters[0].amax_peers = model.parameters[2].amax_peers = {&peers};
    fsdp::Unit unit = model.make_unit(alone[0], stream);
    unit.unshard(stream);
    for (int i = 0; i < 3; ++i) {
      const void* scale = unit.scaled_weight(std::to_string(i), stream).scale;
      EXPECT_FLOAT_EQ(read({scale, DType::f32, {}}, stream)[0], i == 1 ? own : peers.size());
    }
  });
}

TEST(LocalUnit, BadDescriptionsAreRefusedByName) {
  std::vector<Communicator> alone = make_thread_communicators(1);
  const auto refused = [&](const std::string& text, const std::vector<fsdp::Parameter>& parameters,
                           const fsdp::Recipes& recipes = {}) {
    return throws<InvalidArgument>(
        text, [&] { const fsdp::Unit unit(alone[0], "mlp", parameters, recipes, Stream::host()); });
  };
  Floats memory(8);
  EXPECT_TRUE(refused("unit 'mlp', parameter 'w': dim is 2", {{"w", {2, 4}, 2}}));
  EXPECT_TRUE(refused("give it shape [1]", {{"w", {}}}));
  EXPECT_TRUE(refused("-1", {{"w", {-1, 4}}}));
  EXPECT_TRUE(
      refused("'w' is given twice",
              {{"w", {4}}, {"v", {4}, 0, DType::f32, DType::f32, {}, false, false, {"w"}}}));
  EXPECT_TRUE(refused("from bf16 to f32", {{"w", {4}, 0, DType::bf16, DType::f32}}));
  EXPECT_TRUE(refused("a trained one takes", {{"w", {4}, 0, DType::i32, DType::i32}}));
  EXPECT_TRUE(
      refused("never quantized", {{.name = "w", .shape = {4}, .exempt = true, .keep_fp8 = true}}));
  EXPECT_TRUE(
      refused("needs a recipe", {{.name = "w", .shape = {4}, .keep_fp8 = true}}, {std::nullopt}));
  EXPECT_TRUE(refused("is null", {{.name = "w", .shape = {4}, .amax_peers = {nullptr}}}));
  EXPECT_TRUE(
      refused("overlaps",
              {{.name = "w", .shape = {8}, .shard = memory.data(), .gradient = memory.data()}}));
  EXPECT_TRUE(refused("stochastic", {}, {Recipe{.stochastic = true}}));
  EXPECT_TRUE(refused("e4m3fn or e5m2", {}, {Recipe{}, Recipe{.dtype = DType::bf16}}));
}

}  // namespace
}  // namespace fp8comm::test
