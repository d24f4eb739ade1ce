#include <algorithm>
#include <cmath>
#include <map>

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

TEST_P(Reductions, NarrowRowsThatEndAnywhereInAByte) {
  each_new_rank({.ranks_per_node = 2}, [](Communicator& communicator, Stream stream) {
    Sampler sampler(0);
    for (const Kind kind : {Kind::scatter, Kind::all}) {
      std::vector<ReduceCase> cases;
      for (const DType code : {DType::e2m3, DType::e2m1}) {
        for (const std::int64_t columns : {1, 3, 18, 128, 131, 132, 272}) {
          const Shape shape{5 * communicator.size(), columns};
          const Recipe recipe{kScalings[1 + cases.size() % 4], code};
          cases.push_back(reduce_case(communicator, shape, recipe, [&](int) {
            return sampler.values(numel(shape), DType::bf16);
          }));
          if (kind == Kind::scatter) cases.back().sizes.assign(communicator.size(), 5);
        }
      }
      check_reductions(cases, kind, avg, communicator, stream);
    }
  });
}

TEST_P(Reductions, RaggedRowsOfEachDtypeThatSpanThreadBlocks) {
  each_rank([](Communicator& communicator, Stream stream) {
    Sampler sampler(0);
    std::vector<ReduceCase> cases;
    for (const auto& [rows, columns] : {std::pair{600, 1}, {301, 17}, {41, 255}, {3, 4099}}) {
      for (const DType dtype : kWideTypes) {
        const Shape shape{rows * communicator.size(), columns};
        const Recipe recipe{kScalings[1 + cases.size() % 4],
                            cases.size() % 5 == 4 ? DType::e2m3 : DType::e4m3fn};
        ReduceCase c = reduce_case(communicator, shape, recipe,
                                   [&](int) { return sampler.values(numel(shape), dtype); });
        c.input = c.output = dtype;
        c.sizes.assign(communicator.size(), rows);
        cases.push_back(c);
      }
    }
    check_reductions(cases, Kind::scatter, avg, communicator, stream);
  });
}

TEST_P(Reductions, ANodesSumMayExceedEveryScale) {
  if (GetParam().size() != 8) GTEST_SKIP() << "it takes a node of seven ranks beside another";
  each_new_rank({.ranks_per_node = 7}, [](Communicator& communicator, Stream stream) {
    constexpr float kHuge = 0x1.Ep127;
    for (const Scaling scaling : {Scaling::block, Scaling::mx}) {
      const ReduceCase c = reduce_case(communicator, {128}, Recipe{scaling, DType::e2m1},
                                       [](int) { return filled(128, kHuge); });
      for (const float value : run_reduction(c, Kind::root, avg, communicator, stream))
        EXPECT_NEAR(value, kHuge, kHuge / 4);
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
                               [&](int) { return filled(count, -70000.0 / communicator.size()); });
    c.input = DType::f32;
    c.output = DType::f16;
    EXPECT_EQ(run_reduction(c, Kind::all, sum, communicator, stream), filled(count, -INFINITY));
    EXPECT_EQ(run_reduction(c, Kind::scatter, sum, communicator, stream), filled(8192, -INFINITY));
  });
}

using oracle::largest_of;

/// Results at, just below and beyond the output's largest value, of terms that may cancel.
ReduceCase near_the_edge(Sampler& sampler, Kind kind, int ranks, int divisor, bool quantized) {
  const std::int64_t rows = 2;
  ReduceCase c{.shape = {rows * ranks, sampler.pick(std::array{128, 75})}};
  if (kind == Kind::scatter) c.sizes.assign(ranks, rows);
  c.input = c.output = sampler.pick(kWideTypes);
  if (quantized) {
    c.recipe = sampler.recipe();
    c.recipe->stochastic = sampler.below(4) == 0;
    if (sampler.below(3) == 0) c.output = sampler.pick(kWideTypes);
  }
  const auto uniform = [&] { return static_cast<double>(sampler.below(1 << 20)) / (1 << 19) - 1; };
  const double most = largest_of(c.input);
  const double edge = std::min(largest_of(c.output), 2 * most);
  c.inputs.resize(ranks);
  for (std::int64_t i = 0; i < numel(c.shape); ++i) {
    const double size = sampler.pick(std::array{1.0, 0.95 + uniform() / 20, 2 + uniform()});
    const double spread = sampler.pick(std::array{0.0, 0.2, 1.0}) * edge;
    double rest = std::copysign(size * edge * divisor, uniform());
    for (int rank = 0; rank < ranks; ++rank) {
      const double term = rest / (ranks - rank) + (rank + 1 < ranks ? spread * uniform() : 0);
      const Floats one{static_cast<float>(std::clamp(term, -most, most))};
      c.inputs[rank].push_back(oracle::load(oracle::store(one, c.input), c.input)[0]);
      rest -= c.inputs[rank].back();
    }
  }
  return c;
}

struct EdgeCounts {
  int finite = 0;
  int infinite = 0;
};

/// By the promises of docs/numerics.md, from sums in f64.
void check_edge(const ReduceCase& c, const Floats& result, std::size_t first, int divisor,
                const Communicator& communicator, EdgeCounts& counts) {
  const double largest = largest_of(c.output);
  const std::map<DType, double> half_steps = {{DType::e4m3fn, 0x1p-4},
                                              {DType::e5m2, 0x1p-3},
                                              {DType::e2m5, 0x1p-6},
                                              {DType::e2m3, 0x1p-4},
                                              {DType::e2m1, 0x1p-2}};
  const double rounding =
      c.recipe ? half_steps.at(c.recipe->dtype) * (c.recipe->stochastic ? 2 : 1) : 0x1p-15;
  // With two exponent bits, a subnormal term is rounded as one of its group's scale would be.
  double scales = 0;
  for (const Floats& input : c.inputs) {
    if (!c.recipe || largest_of(c.recipe->dtype) > 8) break;
    scales += 2.0 * oracle::amax(input, {std::ssize(input)}, Scaling::tensor)[0] /
              largest_of(c.recipe->dtype) / divisor;
  }
  for (std::size_t i = 0; i < result.size(); ++i) {
    std::map<std::uint64_t, double> nodes;
    double exact = 0;
    double magnitudes = 0;
    for (int rank = 0; rank < communicator.size(); ++rank) {
      const double term = static_cast<double>(c.inputs[rank][first + i]) / divisor;
      nodes[communicator.node_of(rank)] += term;
      exact += term;
      magnitudes += std::abs(term);
    }
    double cancelled = nodes.size() > 1 ? magnitudes : 0;
    for (const auto& [node, total] : nodes) cancelled -= std::abs(total);
    const double error = rounding * (nodes.size() > 1 ? 2.5 : 1.01) * (magnitudes + scales);
    const double allowance =
        2 * error + (nodes.size() > 1 ? 1.05 * rounding / (1 - rounding) * largest : 0);
    bool right = true;
    if (std::abs(exact) <= largest && cancelled <= largest) {
      ++counts.finite;
      right = std::abs(result[i] - exact) <= error + (rounding + 0x1p-8) * largest;
    } else if (std::abs(exact) > 1.004 * largest + allowance) {
      ++counts.infinite;
      right = result[i] == std::copysign(INFINITY, exact);
    }
    if (right && !std::isnan(result[i])) continue;
    ADD_FAILURE() << "element " << i << " of " << name(c.input) << " into " << name(c.output)
                  << " is " << result[i] << " for " << exact;
    return;
  }
}

void check_sums_near_the_edge(Communicator& communicator, Stream stream) {
  EdgeCounts counts;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed);
    const auto kind = static_cast<Kind>(seed % 3);
    const ReduceOp op = seed % 2 == 0 ? sum : avg;
    const int divisor = op == avg ? communicator.size() : 1;
    std::vector<ReduceCase> cases;
    for (const bool quantized : {false, true, false, true})
      cases.push_back(near_the_edge(sampler, kind, communicator.size(), divisor, quantized));
    const std::vector<Floats> results = run_reductions(cases, kind, op, communicator, stream);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const std::size_t first = kind == Kind::scatter ? communicator.rank() * results[i].size() : 0;
      check_edge(cases[i], results[i], first, divisor, communicator, counts);
    }
  }
  EXPECT_GT(counts.finite, 1000);
  EXPECT_GT(counts.infinite, communicator.size() > 1 ? 1000 : 0);
}

TEST_P(Reductions, AResultThatFitsIsFiniteAndAnOverflowIsInf) {
  each_rank(check_sums_near_the_edge);
}

TEST_P(Reductions, AResultThatFitsIsFiniteAndAnOverflowIsInfAcrossNodes) {
  if (GetParam().size() < 3) GTEST_SKIP() << "it takes three ranks to make two levels";
  each_new_rank({.ranks_per_node = GetParam().size() > 4 ? 3 : 2, .deterministic = true},
                check_sums_near_the_edge);
}

TEST_P(Reductions, APlainAverageOfTheLargestValuesIsFinite) {
  each_rank([](Communicator& communicator, Stream stream) {
    // Uneven sizes keep it from NCCL's own reduction.
    ReduceCase c = reduce_case(communicator, {8}, {}, [](int) { return filled(8, -0x1.FEp127); });
    c.sizes.resize(communicator.size());
    c.sizes[0] = 8;
    EXPECT_EQ(run_reduction(c, Kind::scatter, avg, communicator, stream),
              filled(c.sizes[communicator.rank()], -0x1.FEp127));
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
