// Groups of several nodes, on a link for each level.

#include <cmath>

#include "tests/collectives/gather_check.hpp"
#include "tests/collectives/reduce_check.hpp"
#include "tests/fsdp/model.hpp"

namespace fp8comm::test {
namespace {

class Levels : public OnEachFabric {
 protected:
  void SetUp() override {
    OnEachFabric::SetUp();
    if (GetParam().size() < 3) GTEST_SKIP() << "it takes three ranks to make two levels";
  }

  static Options on_nodes_of(int ranks, std::size_t chunk_bytes = kSmallChunk) {
    return {.chunk_bytes = chunk_bytes, .ranks_per_node = ranks, .deterministic = true};
  }

  static void check_random_calls(Communicator& communicator, Stream stream) {
    for (int seed = 0; seed < 6; ++seed) {
      SCOPED_TRACE(seed);
      Sampler sampler(seed * 100 + communicator.size());
      check_random_gathers(sampler, communicator, stream);

      const auto kind = static_cast<Kind>(seed % 3);
      const ReduceCase sum = random_reduce_case(sampler, kind, communicator.size(), 50'000);
      check_reductions(std::span(&sum, 1), kind, ReduceOp::avg, communicator, stream);

      const Model model = random_model(sampler, 3);
      fsdp::Unit unit = model.make_unit(communicator, stream);
      if (seed % 2 == 0) unit.prefetch(stream);
      unit.unshard(stream);
      model.check_weights(unit, stream);
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Local, Levels,
                         testing::Values(Fabric{Fabric::kThreads, false, 4},
                                         Fabric{Fabric::kThreads, false, 8},
                                         Fabric{Fabric::kThreads, false, 4, true},
                                         Fabric{Fabric::kThreads, false, 8, true},
                                         Fabric{Fabric::kThreads, true, 4, true}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Ranks, Levels, testing::ValuesIn(process_fabrics()),
                         testing::PrintToStringParamName());

TEST_P(Levels, TwoNodesGiveTheOraclesBits) {
  const int size = GetParam().size();
  each_new_rank(on_nodes_of((size + 1) / 2), [&](Communicator& communicator, Stream stream) {
    check_random_calls(communicator, stream);
    EXPECT_EQ(communicator.stats().peer_collectives > 0, GetParam().peer && size % 2 == 0);
  });
}

TEST_P(Levels, SoDoUnequalNodes) {
  if (GetParam().size() == 3) GTEST_SKIP() << "its two nodes were unequal already";
  if (GetParam().peer && GetParam().cuda) GTEST_SKIP() << "they keep to the transport";
  each_new_rank(on_nodes_of(3), check_random_calls);
}

TEST_P(Levels, SoDoNodesWhoseRanksAreNoNeighbours) {
  if (GetParam().cuda) GTEST_SKIP() << "the order of ranks is the plan's alone";
  each_new_rank(on_nodes_of(2), [](Communicator& communicator, Stream stream) {
    Communicator mixed = *communicator.split(0, communicator.rank() * 5 % 7);
    check_random_calls(mixed, stream);
  });
}

TEST_P(Levels, MoreChunksThanLanesKeepTheirOrder) {
  if (GetParam().size() != 4) GTEST_SKIP() << "it is written for two nodes of two";
  each_new_rank(on_nodes_of(2), [](Communicator& communicator, Stream stream) {
    auto chunks = [&, before = std::uint64_t{0}](int transfers) mutable {
      const std::uint64_t now = communicator.stats().collectives;
      return (now - std::exchange(before, now)) / transfers;
    };
    GatherCase gathered = pattern_case({400, 1024}, communicator);
    gathered.values = Sampler(0).values(numel(gathered.shape), DType::bf16);
    check_gather(gathered, communicator, stream);
    EXPECT_GT(chunks(2), 4);

    const ReduceCase sum = reduce_case(communicator, {400, 1024}, Recipe{}, [](int rank) {
      return Sampler(rank).values(std::int64_t{400} * 1024, DType::bf16);
    });
    check_reductions(std::span(&sum, 1), Kind::all, ReduceOp::avg, communicator, stream);
    EXPECT_GT(chunks(4), 4);

    Model model;
    model.add({1024, 2560}, Sampler(1).normal(std::int64_t{1024} * 2560));
    model.add({7});
    fsdp::Unit unit = model.make_unit(communicator, stream);
    unit.unshard(stream);
    EXPECT_GT(chunks(2), 3);
    model.check_weights(unit, stream);
    const Floats checked = read(unit.weight("0", stream), stream);
    unit.reshard();
    unit.prefetch(stream);
    unit.unshard(stream);
    EXPECT_TRUE(read(unit.weight("0", stream), stream) == checked);
  });
}

TEST_P(Levels, AGatherCountsItsSlotOnceAndNamesARankThatDiffers) {
  if (GetParam().size() != 4) GTEST_SKIP() << "it is written for two nodes of two";
  each_new_rank(on_nodes_of(2, kDefaultChunk), [](Communicator& communicator, Stream stream) {
    check_gather(pattern_case({4, 128}, communicator), communicator, stream);
    const Stats stats = communicator.stats();
    EXPECT_EQ(stats.collectives, 2);
    EXPECT_EQ(stats.wire_bytes, 16 + 128 + 16);
    EXPECT_EQ(stats.internode_bytes, stats.wire_bytes);

    // Rank 2 is the second in the order in which the slots lie.
    const bool differs = communicator.rank() == 2;
    const Gathering gathering(pattern_case({4, 128}, communicator, {.pow2 = differs}), communicator,
                              stream);
    EXPECT_TRUE(throws<Mismatch>(differs ? "differ in the recipe's pow2" : "and rank 2 differ in",
                                 [&] { communicator.all_gather(gathering.item, stream).wait(); }));
    EXPECT_EQ(std::isnan(gathering.values()[std::size_t{2} * 128]), !differs);
    barrier();
  });
}

}  // namespace
}  // namespace fp8comm::test
