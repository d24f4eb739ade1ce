#include <algorithm>
#include <cmath>

#include "tests/collectives/reduce_check.hpp"

namespace fp8comm::test {
namespace {

using enum ReduceOp;

class Reductions : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(Reductions);

Floats filled(std::int64_t count, double value) { return Floats(count, static_cast<float>(value)); }

void check_random_sums(Communicator& communicator, Stream stream) {
  for (int seed = 0; seed < (communicator.size() > 4 ? 9 : 24); ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed * 100 + communicator.size());
    const auto kind = static_cast<Kind>(seed % 3);
    std::vector<ReduceCase> cases(1 + sampler.below(3));
    for (ReduceCase& c : cases) c = random_reduce_case(sampler, kind, communicator.size(), 50'000);
    check_reductions(cases, kind, sampler.pick(std::array{sum, avg}), communicator, stream);
  }
}

TEST_P(Reductions, RandomLists) { each_rank(check_random_sums); }

TEST_P(Reductions, RandomListsOnNodesOfUnequalSize) {
  if (GetParam().size() < 3) GTEST_SKIP() << "it takes three ranks to make two levels";
  each_new_rank({.chunk_bytes = kSmallChunk,
                 .ranks_per_node = GetParam().size() == 3 ? 2 : 3,
                 .deterministic = true},
                check_random_sums);
}

TEST_P(Reductions, EveryScalingInChunksOnNodesOfTwo) {
  const auto body = [](Communicator& communicator, Stream stream) {
    for (const Scaling scaling : kScalings) {
      const std::int64_t rows = 260;
      const Shape shape{rows * communicator.size(), scaling == Scaling::mx ? 96 : 130};
      ReduceCase c = reduce_case(communicator, shape, Recipe{scaling}, [&](int rank) {
        Floats values = pattern(numel(shape) + rank);
        for (std::size_t i = 0; i < values.size(); ++i) values[i] *= static_cast<float>(1 + i % 31);
        return Floats(values.begin() + rank, values.end());
      });
      if (scaling != Scaling::tensor && communicator.size() <= 4)
        check_reductions(std::span(&c, 1), Kind::all, avg, communicator, stream);
      c.sizes.assign(communicator.size(), rows);
      check_reductions(std::span(&c, 1), Kind::scatter, sum, communicator, stream);
    }
  };
  each_new_rank({.chunk_bytes = kSmallChunk, .ranks_per_node = 2, .deterministic = true}, body);
}

TEST_P(Reductions, AlignedTensorsOfEachDtypeAndScaling) {
  each_rank([](Communicator& communicator, Stream stream) {
    Sampler sampler(0);
    const Shape shape{23 * communicator.size(), 272};
    for (const Kind kind : {Kind::scatter, Kind::all}) {
      std::vector<ReduceCase> cases;
      for (const Scaling scaling : kScalings) {
        if (kind == Kind::all && scaling == Scaling::tensor) continue;
        const DType dtype = kWideTypes[cases.size() % 3];
        const Recipe recipe{scaling, kCodeTypes[cases.size() % 2]};
        ReduceCase c = reduce_case(communicator, shape, recipe,
                                   [&](int) { return sampler.values(numel(shape), dtype); });
        c.input = c.output = dtype;
        if (kind == Kind::scatter) c.sizes.assign(communicator.size(), 23);
        cases.push_back(c);
      }
      check_reductions(cases, kind, avg, communicator, stream);
    }
  });
}

TEST_P(Reductions, SmallShapesSumExactly) {
  each_rank([](Communicator& communicator, Stream stream) {
    std::vector<ReduceCase> cases;
    for (const Shape& shape :
         {Shape{}, Shape{1}, Shape{7}, Shape{2, 3, 5}, Shape{0}, Shape{1000}}) {
      for (const Scaling scaling : {Scaling::tensor, Scaling::row, Scaling::block}) {
        cases.push_back(reduce_case(communicator, shape, Recipe{scaling},
                                    [&](int rank) { return filled(numel(shape), 7 << rank % 4); }));
      }
    }
    int total = 0;
    for (int rank = 0; rank < communicator.size(); ++rank) total += 7 << rank % 4;
    for (const Floats& result : run_reductions(cases, Kind::all, sum, communicator, stream)) {
      EXPECT_EQ(result, filled(std::ssize(result), total));
    }
  });
}

TEST_P(Reductions, NanAndInfNeverTurnFiniteNorLinger) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const float odd : {NAN, INFINITY, 1.0F}) {
      ReduceCase c = reduce_case(communicator, {4}, Recipe{}, [](int) { return filled(4, 1); });
      c.inputs[0] = {1, odd, 2, 4};
      const Floats result = run_reduction(c, Kind::all, sum, communicator, stream);
      EXPECT_EQ(std::isfinite(result[1]), std::isfinite(odd));
    }
  });
}

TEST_P(Reductions, ASumBeyondTheOutputTypeIsInf) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::int64_t count = 8192 * communicator.size();
    ReduceCase c = reduce_case(communicator, {count}, Recipe{},
                               [&](int) { return filled(count, -66000.0 / communicator.size()); });
    c.input = DType::f32;
    c.output = DType::f16;
    EXPECT_EQ(run_reduction(c, Kind::all, sum, communicator, stream), filled(count, -INFINITY));
    EXPECT_EQ(run_reduction(c, Kind::scatter, sum, communicator, stream), filled(8192, -INFINITY));
  });
}

TEST_P(Reductions, AContributionThatRoundsBeyondF32Saturates) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const std::int64_t count : {32, 7}) {
      ReduceCase c = reduce_case(communicator, {count}, Recipe{Scaling::mx}, [&](int rank) {
        return filled(count, rank == 0 ? -0x1.FEp127 : 0);
      });
      c.output = DType::f32;
      for (const float value : run_reduction(c, Kind::root, sum, communicator, stream))
        EXPECT_TRUE(std::isfinite(value));
    }
  });
}

TEST_P(Reductions, AMismatchOnAnotherNodeReachesEveryRank) {
  if (GetParam().size() != 4 && GetParam().threads != 3)
    GTEST_SKIP() << "it is written for two small nodes";
  for (const Scaling scaling : {Scaling::block, Scaling::row}) {
    each_new_rank({.ranks_per_node = 2}, [&](Communicator& communicator, Stream stream) {
      const std::int64_t count = 128 * communicator.size();
      const Recipe recipe{.scaling = scaling, .pow2 = communicator.rank() == 1};
      const ReduceCase c =
          reduce_case(communicator, {count}, recipe, [&](int) { return filled(count, 1); });
      EXPECT_TRUE(throws<Mismatch>(
          "differ in", [&] { run_reduction(c, Kind::scatter, sum, communicator, stream); }));
      barrier();
    });
  }
}

TEST_P(Reductions, ASmallGradientSurvivesBesideALargeOne) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::array cases = {
        reduce_case(communicator, {200}, Recipe{}, [](int) { return filled(200, 1); }),
        reduce_case(communicator, {56}, Recipe{}, [](int) { return filled(56, 0x1p-20); })};
    EXPECT_EQ(run_reductions(cases, Kind::all, avg, communicator, stream)[1], filled(56, 0x1p-20));
  });
}

TEST_P(Reductions, InPlace) {
  each_rank(
      [](Communicator& communicator, Stream stream) {
        const std::int64_t part = 15 * 2048;
        const std::int64_t count = part * communicator.size();
        const Buffer buffer(stream, oracle::store(pattern(count), DType::bf16));
        ReduceItem item{.recipe = Recipe{}};
        item.input = item.output = Tensor{buffer.data(), DType::bf16, {count}};
        communicator.all_reduce(item, avg, stream);
        item.output = {buffer.data() + 2 * part * communicator.rank(), DType::bf16, {part}};
        communicator.reduce_scatter(item, avg, stream);
        EXPECT_EQ(oracle::load(buffer.read(), DType::bf16), pattern(count));
      },
      kSmallChunk);
}

TEST_P(Reductions, StochasticRoundingIsUnbiasedAndRepeatable) {
  if (GetParam().size() != 2 && GetParam().threads != 3)
    GTEST_SKIP() << "one count of ranks a fabric is enough";
  std::array<float, 2> totals{};
  for (float& total : totals) {
    each_new_rank({}, [&](Communicator& communicator, Stream stream) {
      ReduceCase c = reduce_case(communicator, {2}, Recipe{.stochastic = true, .seed = 5},
                                 [](int) { return Floats{448, 17}; });
      float own = 0;
      for (int i = 0; i < 100; ++i)
        own += run_reduction(c, Kind::all, avg, communicator, stream)[1];
      if (communicator.rank() == 0) total = own;
      EXPECT_NEAR(own, 1700, 40);  // Rounding to nearest gives 1600.
    });
  }
  EXPECT_EQ(totals[0], totals[1]);
}

TEST_P(Reductions, RanksDrawDifferently) {
  if (GetParam().size() < 3) GTEST_SKIP() << "it takes two senders";
  each_rank([](Communicator& communicator, Stream stream) {
    Floats values = filled(4096, 17);
    values[0] = 448;
    const Recipe recipe{.scaling = Scaling::tensor, .stochastic = true};
    const Floats sums =
        run_reduction(reduce_case(communicator, {4096}, recipe, [&](int) { return values; }),
                      Kind::root, sum, communicator, stream);
    const int senders = communicator.size() - 1;
    const auto one_went_up = static_cast<float>(17 + 16 * senders + 2);
    const double expected = sums.empty() ? 0 : 4095.0 * senders / (1 << senders);
    EXPECT_NEAR(std::ranges::count(sums, one_went_up), expected, expected / 4);
  });
}

TEST_P(Reductions, ErrorAndTrafficOnGaussianData) {
  struct Row {
    int ranks;
    int per_node;
    double scatter;
    double all;
  };
  if (GetParam().size() % 2 != 0) GTEST_SKIP() << "the table has 2, 4 and 8 ranks";
  for (const Row& row : {Row{2, 2, 0.018, 0.031},
                         {4, 4, 0.022, 0.034},
                         {8, 8, 0.024, 0.035},
                         {4, 2, 0.026, 0.036},
                         {8, 4, 0.029, 0.039}}) {
    if (row.ranks != GetParam().size()) continue;
    each_new_rank({.ranks_per_node = row.per_node}, [&](Communicator& communicator, Stream stream) {
      const std::int64_t part = 32768;
      const std::int64_t count = part * row.ranks;
      ReduceCase c = reduce_case(communicator, {count}, Recipe{},
                                 [&](int rank) { return Sampler(rank).normal(count); });
      c.input = c.output = DType::f32;
      const auto error = [&](Kind kind, std::int64_t first) {
        const Floats result = run_reduction(c, kind, sum, communicator, stream);
        double squares = 0;
        double misses = 0;
        for (std::size_t i = 0; i < result.size(); ++i) {
          double exact = 0;
          for (const Floats& input : c.inputs) exact += input[first + i];
          squares += exact * exact;
          misses += std::pow(result[i] - exact, 2);
        }
        return std::sqrt(misses / squares);
      };
      EXPECT_NEAR(error(Kind::scatter, part * communicator.rank()), row.scatter, row.scatter / 20);
      const int other_nodes = row.ranks / row.per_node - 1;
      EXPECT_EQ(communicator.stats().internode_bytes, other_nodes * (16 + part + part / 32));
      EXPECT_EQ(communicator.stats().collectives, 1 + other_nodes);
      EXPECT_NEAR(error(Kind::all, 0), row.all, row.all / 20);
    });
  }
}

TEST_P(Reductions, BadArgumentsAreRefused) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Buffer memory(stream, 1024);
    ReduceItem item{.recipe = Recipe{}};
    item.input = item.output = Tensor{memory.data(), DType::bf16, {16}};
    const auto refuses = [&](const std::string& text, ReduceOp op) {
      EXPECT_TRUE(
          throws<InvalidArgument>(text, [&] { communicator.all_reduce(item, op, stream); }));
    };
    refuses("all_reduce: op is max; with a recipe it takes sum or avg", max);
    EXPECT_TRUE(throws<InvalidArgument>("reduce: root is -1",
                                        [&] { communicator.reduce(item, sum, -1, stream); }));
    item.output.data = memory.data() + 2;
    refuses("overlaps", sum);
    item.output.shape = {8};
    refuses("the output has shape [8]", sum);
    item.sizes = {16};
    refuses("only a reduce-scatter takes it", sum);
  });
}

TEST_P(Reductions, RanksThatDisagreeGetNanAndAnError) {
  if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks to disagree";
  each_new_rank({}, [](Communicator& communicator, Stream stream) {
    const Buffer input(stream, Bytes(512 * communicator.size()));
    const Buffer output(stream, 512);
    ReduceItem item{.recipe = Recipe{Scaling::block, kCodeTypes[communicator.rank() == 0 ? 1 : 0]}};
    item.input = {input.data(), DType::f32, {128 * communicator.size()}};
    item.output = {output.data(), DType::f32, {128}};
    EXPECT_TRUE(throws<Mismatch>("differ in the recipe's dtype",
                                 [&] { communicator.reduce_scatter(item, sum, stream).wait(); }));
    EXPECT_TRUE(same(output.read(), oracle::store(filled(128, NAN), DType::f32)));
    barrier();
  });
}

}  // namespace
}  // namespace fp8comm::test
