#include "tests/kernels/cast_check.hpp"

namespace fp8comm::test {
namespace {

class Shapes : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(Shapes);

CastCase draw(Sampler& sampler, const Shape& shape, const Recipe& recipe, DType input) {
  CastCase c{sampler.values(numel(shape), input), shape, recipe, input, sampler.pick(kWideTypes)};
  c.input_offset = sampler.offset(c.input);
  c.code_offset = sampler.offset(DType::u8);
  c.scale_offset = sampler.offset(scale_dtype(recipe.scaling));
  c.output_offset = sampler.offset(c.output);
  return c;
}

CastCase draw(Sampler& sampler, std::int64_t most_elements) {
  const Recipe recipe = sampler.recipe();
  const Shape shape = sampler.shape(recipe.scaling == Scaling::tile ? 2 : 0, most_elements);
  CastCase c = draw(sampler, shape, recipe, sampler.pick(kWideTypes));
  if (sampler.below(5) == 0) {
    c.amax = oracle::amax(c.values, shape, recipe.scaling);
    for (float& amax : *c.amax) amax *= 0.7F;
  }
  return c;
}

TEST_P(Shapes, RandomTensors) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed);
    check_cast(draw(sampler, 100'000), stream);
  }
}

TEST_P(Shapes, RandomLists) {
  for (const int count : {0, 2, 16, 17, 300}) {
    Sampler sampler(count);
    std::vector<CastCase> cases;
    cases.reserve(count);
    for (int i = 0; i < count; ++i) cases.push_back(draw(sampler, 20'000));
    check_casts(cases, stream);
  }
}

TEST_P(Shapes, EveryPairOfOffsets) {
  Sampler sampler(0);
  std::vector<CastCase> cases;
  for (const std::int64_t length : {0, 1, 15, 17, 4097}) {
    for (std::size_t wide = 2; wide <= 16; wide += 2) {
      for (std::size_t code = 1; code <= 16; ++code) {
        cases.push_back({sampler.values(length, DType::bf16),
                         {length},
                         {},
                         DType::bf16,
                         DType::f16,
                         {},
                         wide,
                         code,
                         4,
                         wide});
      }
    }
  }
  check_casts(cases, stream);
}

TEST_P(Shapes, NarrowRowsOfEveryLength) {
  Sampler sampler(0);
  std::vector<CastCase> cases;
  for (const DType code : {DType::e2m3, DType::e2m1}) {
    for (std::int64_t columns = 1; columns <= 260; ++columns) {
      cases.push_back(
          draw(sampler, {3, columns}, {sampler.pick(kScalings), code}, sampler.pick(kWideTypes)));
    }
  }
  check_casts(cases, stream);
}

TEST_P(Shapes, RowsAroundEachLimitOfAThreadBlock) {
  Sampler sampler(0);
  for (const std::int64_t columns : {8192, 8193, 16384, 16385, 40000, 131072, 131073}) {
    for (const DType input : {DType::f32, DType::bf16}) {
      check_cast(draw(sampler, {3, columns}, {Scaling::row}, input), stream);
    }
  }
}

TEST_P(Shapes, StackedMatricesWithShortTiles) {
  Sampler sampler(0);
  for (const DType input : kWideTypes) {
    check_cast(draw(sampler, {3, 200, 321}, {Scaling::tile}, input), stream);
  }
}

TEST_P(Shapes, AnEmptyTensorStillHasItsScales) {
  for (const Shape& shape : {Shape{0, 16}, Shape{5, 0}, Shape{2, 0, 3, 4}, Shape{0, 0}}) {
    for (const Scaling scaling : kScalings) check_cast({{}, shape, {scaling}}, stream);
  }
}

TEST_P(Shapes, AnEmptyTensorMayBeNullThroughout) {
  for (const Scaling scaling : kScalings) {
    const Tensor wide{nullptr, DType::bf16, {0, 128}};
    const ScaledTensor scaled{nullptr, nullptr, {0, 128}, {scaling}};
    EXPECT_NO_THROW(amax({wide, scaling, nullptr}, stream));
    EXPECT_NO_THROW(quantize({wide, scaled}, stream));
    EXPECT_NO_THROW(dequantize({scaled, wide}, stream));
  }
}

TEST_P(Shapes, HugeTensorsWrapNoIndex) {
  constexpr std::int64_t kCount = HugePattern::kCount;
  const HugePattern wide(stream, kCount, DType::bf16);
  const detail::Workspace codes(*detail::default_allocator(), kCount, stream);
  const detail::Workspace scales(*detail::default_allocator(), kCount / 32, stream);
  wide.fill(0, kCount);
  for (const Scaling scaling : kScalings) {
    const bool matrix = scaling == Scaling::row || scaling == Scaling::tile;
    const Shape shape = matrix ? Shape{kCount / 768, 768} : Shape{kCount};
    const Tensor tensor{wide.at(0), DType::bf16, shape};
    const ScaledTensor scaled{codes.data(), scales.data(), shape, {scaling}};
    quantize({tensor, scaled}, stream);
    wide.clear();
    dequantize({scaled, tensor}, stream);
    EXPECT_TRUE(wide.is_whole()) << name(scaling);
  }
}

TEST(LocalHost, ScaleShapes) {
  const Shape shape{3, 200, 129};
  EXPECT_EQ(scale_shape(shape, Scaling::tensor), Shape{});
  EXPECT_EQ(scale_shape(shape, Scaling::row), (Shape{3, 200, 1}));
  EXPECT_EQ(scale_shape(shape, Scaling::block), (Shape{3, 200, 2}));
  EXPECT_EQ(scale_shape(shape, Scaling::tile), (Shape{3, 2, 2}));
  EXPECT_EQ(scale_shape(shape, Scaling::mx), (Shape{3, 200, 5}));
  EXPECT_EQ(scale_shape({300}, Scaling::block), Shape{3});
}

}  // namespace
}  // namespace fp8comm::test
