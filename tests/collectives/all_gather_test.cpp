#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

class AllGather : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(AllGather);

Stats stats_of(const std::vector<GatherCase>& cases, Communicator& communicator, Stream stream) {
  const Stats before = communicator.stats();
  check_gathers(cases, communicator, stream);
  const Stats after = communicator.stats();
  return {after.collectives - before.collectives, after.original_bytes - before.original_bytes,
          after.wire_bytes - before.wire_bytes, after.internode_bytes - before.internode_bytes};
}

void check_random_lists(Communicator& communicator, Stream stream) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed * 100 + communicator.size());
    check_random_gathers(sampler, communicator, stream);
  }
}

TEST_P(AllGather, RandomLists) { each_rank(check_random_lists); }

TEST_P(AllGather, RandomListsInChunks) { each_rank(check_random_lists, kSmallChunk); }

TEST_P(AllGather, EveryScalingAlongEveryDimensionInChunks) {
  const auto body = [](Communicator& communicator, Stream stream) {
    for (const Shape& shape : {Shape{2, 131, 270}, Shape{2, 40'000}}) {
      GatherCase c{Sampler(1).values(numel(shape), DType::bf16), shape};
      for (c.dim = 0; c.dim < std::ssize(shape); ++c.dim) {
        c.sizes = chunked(shape[c.dim], communicator.size());
        c.form = c.dim == 1 ? Form::quantize : Form::round_trip;
        for (const Scaling scaling : kScalings) {
          c.recipe.scaling = scaling;
          check_gather(c, communicator, stream);
        }
      }
    }
  };
  each_rank(body, kSmallChunk);
}

TEST_P(AllGather, EveryByteOfEveryEightBitDtype) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const std::int64_t length : {256, 257}) {
      Bytes expected(length * communicator.size());
      std::iota(expected.begin(), expected.end(), 0);
      const std::uint8_t* own = expected.data() + length * communicator.rank();
      for (const DType dtype : kByteTypes) {
        const Buffer shard(stream, Bytes(own, own + length), 1);
        const Buffer whole(stream, expected.size(), 3);
        GatherItem item;
        item.shard = ConstTensor{shard.data(), dtype, {length}};
        item.whole = Tensor{whole.data(), dtype, {std::ssize(expected)}};
        communicator.all_gather(item, stream);
        EXPECT_TRUE(same(whole.read(), expected)) << name(dtype);
      }
    }
  });
}

TEST_P(AllGather, ShortAndEmptyShardsTakePart) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const std::int64_t rows : {16, 2, 5, 0}) {
      for (const Scaling scaling : kScalings) {
        const Gathering gathering(pattern_case({rows, 16}, communicator, {scaling}), communicator,
                                  stream);
        communicator.all_gather(gathering.item, stream);
        EXPECT_EQ(gathering.values(), pattern(rows * 16)) << name(scaling);
      }
    }
  });
}

TEST_P(AllGather, ACutTileHasOneScale) {
  each_rank([](Communicator& communicator, Stream stream) {
    GatherCase c = pattern_case({384, 128}, communicator, {Scaling::tile});
    c.values.assign(c.values.size(), 1);
    c.values[200 * 128] = 448;
    c.form = Form::quantize;
    const Gathering gathering(c, communicator, stream);
    communicator.all_gather(gathering.item, stream);
    EXPECT_EQ(gathering.scales(), (Floats{1 / 448.0F, 1, 1 / 448.0F}));
  });
}

TEST_P(AllGather, ANanSurvivesTheMaximumAmongRanks) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const float bad : {NAN, INFINITY}) {
      GatherCase c = pattern_case({24, 16}, communicator, {Scaling::tensor});
      c.values.back() = bad;
      const Gathering gathering(c, communicator, stream);
      communicator.all_gather(gathering.item, stream);
      EXPECT_TRUE(std::ranges::all_of(gathering.values(), [](float x) { return std::isnan(x); }));
    }
  });
}

TEST_P(AllGather, UnevenShardsCostAboutAByteAnElement) {
  each_rank([](Communicator& communicator, Stream stream) {
    GatherCase c = pattern_case({137, 256}, communicator);
    c.sizes.assign(communicator.size(), 0);
    c.sizes.front() += 100;
    c.sizes.back() += 37;
    const Stats stats = stats_of({c}, communicator, stream);
    const std::int64_t rows = c.sizes[communicator.rank()];
    const bool sends = communicator.size() > 1;
    EXPECT_EQ(stats.original_bytes, sends ? rows * 512 : 0);
    EXPECT_EQ(stats.wire_bytes, sends ? 16 + rows * 256 + (rows * 8 + 15) / 16 * 16 : 0);
    EXPECT_EQ(stats.internode_bytes, 0);
  });
}

TEST_P(AllGather, AListIsOneCollectiveAndOneMoreForSharedScales) {
  each_rank([](Communicator& communicator, Stream stream) {
    for (const Scaling scaling : {Scaling::block, Scaling::tensor}) {
      const std::vector cases(256, pattern_case({24, 64}, communicator, {scaling}));
      const int expected = communicator.size() == 1 ? 0 : scaling == Scaling::block ? 1 : 2;
      EXPECT_EQ(stats_of(cases, communicator, stream).collectives, expected);
    }
    EXPECT_EQ(stats_of({}, communicator, stream).collectives, 0);
  });
}

TEST_P(AllGather, AnActivationIsCastAndGatheredOnceAlongItsSequence) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::int64_t length = 4 * std::int64_t{communicator.size()};
    GatherCase c{.shape = {2, length, 16}, .dim = 1, .form = Form::quantize};
    for (std::int64_t i = 0; i < numel(c.shape); ++i)
      c.values.push_back(i / 16 % length < 4 ? 1 : 4);
    c.sizes = chunked(length, communicator.size());
    const std::uint64_t before = communicator.stats().collectives;
    check_gather(c, communicator, stream);
    EXPECT_EQ(communicator.stats().collectives - before, communicator.size() > 1);
  });
}

TEST_P(AllGather, InPlace) {
  const auto body = [](Communicator& communicator, Stream stream) {
    const Shape shape{150 * communicator.size(), 200};
    const Floats values = Sampler(2).values(numel(shape), DType::bf16);
    const Bytes exact = oracle::store(values, DType::bf16);
    const std::size_t part = exact.size() / communicator.size();
    const std::size_t own = part * communicator.rank();
    Bytes start(exact.size());
    std::copy_n(exact.data() + own, part, start.data() + own);
    for (const auto& recipe : {std::optional<Recipe>(), std::optional(Recipe{Scaling::tile})}) {
      const Buffer whole(stream, start);
      GatherItem item{.recipe = recipe};
      item.shard = ConstTensor{whole.data() + own, DType::bf16, {150, 200}};
      item.whole = Tensor{whole.data(), DType::bf16, shape};
      communicator.all_gather(item, stream);
      EXPECT_TRUE(
          same(whole.read(), recipe ? oracle::dequantize(oracle::quantize(values, shape, *recipe),
                                                         shape, *recipe, DType::bf16)
                                    : exact));
    }
  };
  each_rank(body, kSmallChunk);
}

TEST_P(AllGather, AShardMayEndInsideAByte) {
  each_rank([](Communicator& communicator, Stream stream) {
    Sampler sampler(0);
    std::vector<GatherCase> cases;
    for (const DType code : {DType::e2m3, DType::e2m1}) {
      for (const Scaling scaling : kScalings) {
        for (const int dim : {0, 1}) {
          GatherCase& c = cases.emplace_back(pattern_case({9, 301}, communicator, {scaling, code}));
          c.values = sampler.values(numel(c.shape), c.input);
          c.dim = dim;
          c.sizes = sampler.sizes(c.shape[dim], communicator.size());
        }
      }
    }
    check_gathers(cases, communicator, stream);
  });
}

TEST_P(AllGather, NoOperandHoldsNarrowCodes) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Buffer memory(stream, 4096);
    const Shape whole{4 * communicator.size()};
    const Recipe recipe{Scaling::block, DType::e2m1};
    const auto refuses = [&](const GatherItem& item) {
      EXPECT_TRUE(throws<InvalidArgument>("e2m1 is a format for the wire",
                                          [&] { communicator.all_gather(item, stream); }));
    };
    std::byte* const in = memory.data();
    std::byte* const out = in + 1024;
    refuses({ConstTensor{in, DType::f32, {4}}, ScaledTensor{out, out + 1024, whole, recipe}});
    refuses({ConstScaledTensor{in, in + 512, {4}, recipe}, Tensor{out, DType::f32, whole}});
    refuses({ConstTensor{in, DType::e2m1, {4}}, Tensor{out, DType::e2m1, whole}});
  });
}

}  // namespace
}  // namespace fp8comm::test
