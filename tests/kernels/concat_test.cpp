#include <deque>
#include <numeric>

#include "tests/support/buffer.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {
namespace {

class Concat : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(Concat);

Bytes noise(std::size_t size, Sampler& sampler) {
  Bytes bytes(size);
  for (std::uint8_t& byte : bytes) byte = sampler.below(256);
  return bytes;
}

/// Of dense tensors: for each index of the dimensions before `dim`, a slab of each in turn.
template <class T>
std::vector<T> interleave(const std::vector<std::vector<T>>& parts, const Shape& shape, int dim) {
  const std::int64_t slabs = numel({shape.begin(), shape.begin() + dim});
  std::vector<T> whole;
  for (std::int64_t slab = 0; slab < slabs; ++slab) {
    for (const std::vector<T>& part : parts) {
      const std::size_t size = part.size() / slabs;
      whole.insert(whole.end(), part.begin() + slab * size, part.begin() + (slab + 1) * size);
    }
  }
  return whole;
}

struct Layout {
  Shape shape;
  Shape strides;  ///< None means dense.
  std::size_t offset = 0;
};

/// `dense` as `layout` has it, with nothing behind its last element.
Bytes spread(const Bytes& dense, const Layout& layout, std::size_t width) {
  if (layout.strides.empty()) return dense;
  Bytes memory;
  for (std::size_t i = 0; i < dense.size() / width; ++i) {
    std::size_t at = 0;
    for (std::size_t dim = layout.shape.size(), rest = i; dim-- > 0; rest /= layout.shape[dim]) {
      at += rest % layout.shape[dim] * layout.strides[dim] * width;
    }
    memory.resize(std::max(memory.size(), at + width));
    std::copy_n(dense.begin() + i * width, width, memory.begin() + at);
  }
  return memory;
}

/// Dense, or with its dimensions in any order and gaps between them.
Layout random_layout(const Shape& shape, DType dtype, Sampler& sampler) {
  Layout layout{shape, {}, sampler.offset(dtype)};
  if (sampler.below(3) == 0) return layout;
  Shape order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (sampler.below(2) == 0) std::swap(order[0], order[sampler.below(std::ssize(order))]);
  layout.strides = shape;
  std::int64_t stride = sampler.below(8) == 0 ? 2 : 1;
  for (const std::int64_t dim : order) {
    layout.strides[dim] = stride;
    stride = stride * shape[dim] + sampler.pick(std::array{0, 0, 3, 16});
  }
  return layout;
}

/// Concatenates, and splits the same bytes again from `whole`, whose shape is filled in here.
void check(const std::vector<Layout>& layouts, int dim, DType dtype, Stream stream,
           Layout whole = {}) {
  const std::size_t width = size_of(dtype);
  Sampler sampler(layouts.size());
  std::deque<Buffer> sources;
  std::deque<Buffer> targets;
  std::vector<Bytes> parts;
  std::vector<StridedTensor> inputs;
  std::vector<Tensor> outputs;
  whole.shape = layouts[0].shape;
  whole.shape[dim] = 0;
  for (const Layout& layout : layouts) {
    whole.shape[dim] += layout.shape[dim];
    const Bytes& part = parts.emplace_back(noise(numel(layout.shape) * width, sampler));
    sources.emplace_back(stream, spread(part, layout, width), layout.offset);
    targets.emplace_back(stream, part.size(), layout.offset);
    inputs.push_back({sources.back().data(), dtype, layout.shape, layout.strides});
    outputs.push_back({targets.back().data(), dtype, layout.shape});
  }
  const Bytes expected = interleave(parts, whole.shape, dim);

  const Buffer joined(stream, expected.size(), whole.offset);
  EXPECT_EQ(concat_shape(inputs, dim), whole.shape);
  concat(inputs, dim, {joined.data(), dtype, whole.shape}, stream);
  EXPECT_TRUE(same(joined.read(), expected));

  const Buffer source(stream, spread(expected, whole, width), whole.offset);
  split({source.data(), dtype, whole.shape, whole.strides},
        dim - static_cast<int>(whole.shape.size()), outputs, stream);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    EXPECT_TRUE(same(targets[i].read(), parts[i])) << "output " << i;
  }
}

TEST_P(Concat, EmptyAndTransposedInputs) {
  check({{{3, 5}}, {{0, 5}}, {{2, 5}}}, 0, DType::e4m3fn, stream);
  check({{{3, 5}}, {{3, 7}, {1, 3}}}, 1, DType::e4m3fn, stream);
  check({{{0, 5}}, {{0, 2}}}, 1, DType::e4m3fn, stream);
}

TEST_P(Concat, OffsetsAndLengths) {
  for (const std::size_t from : {0, 1, 15, 32}) {
    for (const std::size_t to : {0, 1, 17, 31}) {
      std::vector<Layout> layouts;
      for (const int length : {4097, 0, 1, 15, 17, 16387}) layouts.push_back({{length}, {}, from});
      check(layouts, 0, DType::e5m2, stream, {{}, {}, to});
    }
  }
}

TEST_P(Concat, RowsAndTransposesOfEachWidth) {
  for (const DType dtype : {DType::e8m0fnu, DType::bf16, DType::f32, DType::f64}) {
    const std::size_t offset = size_of(dtype);
    check({{{37, 515}}, {{37, 1}}, {{37, 256}}, {{37, 16}, {}, offset}}, 1, dtype, stream);
    check({{{301, 45}, {1, 303}, offset}, {{301, 32}, {1, 301}}}, 1, dtype, stream,
          {{}, {1, 301}, offset});
    check({{{17, 3, 33}, {1, 600, 17}}, {{20, 3, 33}, {1, 20, 60}}}, 0, dtype, stream);
  }
  // Pairs of f64 are the widest unit.
  check({{{19, 35, 2}, {2, 38, 1}}, {{19, 3, 2}}}, 1, DType::f64, stream);
}

TEST_P(Concat, AnExpandedInputRepeats) {
  const Buffer row(stream, Bytes{1, 2, 3});
  const Buffer output(stream, 12, 1);
  const Shape shape{2, 3};
  const Shape down{0, 1};
  const Shape across{1, 0};
  const std::vector<StridedTensor> inputs{{row.data(), DType::u8, shape, down},
                                          {row.data(), DType::u8, shape, across}};
  concat(inputs, 0, {output.data(), DType::u8, {4, 3}}, stream);
  EXPECT_EQ(output.read(), (Bytes{1, 2, 3, 1, 2, 3, 1, 1, 1, 2, 2, 2}));
}

TEST_P(Concat, LongLists) {
  check(std::vector<Layout>(1000, {{4099}}), 0, DType::e4m3fn, stream);
  check(std::vector<Layout>(100, {{17, 3}, {1, 17}}), 1, DType::bf16, stream);
  // Few pieces, but more axes than a launch's arguments hold.
  check(std::vector<Layout>(20, {Shape(7, 2), {1, 2, 4, 8, 16, 32, 64}}), 3, DType::u8, stream);
}

TEST_P(Concat, RandomTensors) {
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Sampler sampler(seed);
    const DType dtype = sampler.pick(
        std::array{DType::e4m3fn, DType::e2m1fn_x2, DType::f16, DType::i32, DType::f64});
    Shape shape = sampler.shape(1, 20'000);
    const auto dim = static_cast<int>(sampler.below(std::ssize(shape)));
    const Layout whole = random_layout(shape, dtype, sampler);
    std::vector<Layout> layouts;
    for (std::int64_t count = 1 + sampler.below(4), left = shape[dim]; count > 0; --count) {
      shape[dim] = count == 1 ? left : sampler.below(left + 1);
      left -= shape[dim];
      layouts.push_back(random_layout(shape, dtype, sampler));
    }
    check(layouts, dim, dtype, stream, whole);
  }
}

TEST_P(Concat, HugeTensorsWrapNoIndex) {
  constexpr std::int64_t kCount = HugePattern::kCount;
  constexpr DType kCode = DType::e4m3fn;
  const HugePattern huge(stream, kCount, kCode);

  // The pattern repeats every five rows, so a small input can be expanded to all the rest. Its
  // columns go as long runs and as single bytes.
  constexpr std::int64_t kColumns = 768;
  constexpr std::int64_t kPeriods = kCount / (5 * kColumns);
  const Bytes period = oracle::store(pattern(5 * kColumns), kCode);
  const Buffer source(stream, period);
  const Shape strides{0, kColumns, 1};
  const Shape wide{kPeriods, 5, kColumns - 1};
  const Shape narrow{kPeriods, 5, 1};
  const std::vector<StridedTensor> inputs{{source.data(), kCode, wide, strides},
                                          {source.data() + wide[2], kCode, narrow, strides}};
  concat(inputs, 2, {huge.at(0), kCode, {kPeriods, 5, kColumns}}, stream);
  huge.fill(kPeriods * 5 * kColumns, kCount);
  EXPECT_TRUE(huge.is_whole());

  // Its first and last bytes, side by side, are a transpose.
  const Shape ends{30, 2};
  const Shape far{1, kCount - 30};
  const Buffer output(stream, 60);
  split({huge.at(0), kCode, ends, far}, 0, std::vector{Tensor{output.data(), kCode, ends}}, stream);
  Bytes expected;
  for (int i = 0; i < 60; ++i) expected.push_back(period[(i / 2 + i % 2 * far[1]) % 15]);
  EXPECT_TRUE(same(output.read(), expected));

  // On the host one run is one memcpy, and fresh pages for a second tensor take seconds.
  if (!stream.is_cuda()) return;
  const HugePattern copy(stream, kCount, kCode);
  split({huge.at(0), kCode, Shape{kCount}}, 0,
        std::vector<Tensor>{{copy.at(0), kCode, {kCount - 101}},
                            {copy.at(kCount - 101), kCode, {101}}},
        stream);
  EXPECT_TRUE(copy.is_whole());
}

/// A scaled tensor in memory of its own.
struct Held {
  Held(Stream stream, const Quantized& content, const Shape& shape, const Recipe& recipe)
      : codes(stream, content.codes, 1),
        scales(stream, content.scales, 4),
        tensor{codes.data(), scales.data(), shape, recipe} {}

  /// Unwritten.
  Held(Stream stream, const Shape& shape, const Recipe& recipe)
      : Held(stream,
             {Bytes(numel(shape), 0xC3), Bytes(numel(scale_shape(shape, recipe.scaling)) *
                                                   size_of(scale_dtype(recipe.scaling)),
                                               0xC3)},
             shape, recipe) {}

  [[nodiscard]] StridedScaledTensor view() const {
    return {tensor.data, tensor.scale, tensor.shape, tensor.recipe};
  }

  [[nodiscard]] Bytes values() const {
    return oracle::dequantize({codes.read(), scales.read()}, tensor.shape, tensor.recipe,
                              DType::f32);
  }

  Buffer codes;
  Buffer scales;
  ScaledTensor tensor;
};

TEST_P(Concat, ScaledTensorsKeepTheirValues) {
  Sampler sampler(1);
  for (const Scaling scaling : {Scaling::row, Scaling::block, Scaling::tile, Scaling::mx}) {
    for (int dim = 0; dim < (scaling == Scaling::row ? 2 : 3); ++dim) {
      const Recipe recipe{scaling, sampler.pick(kFp8Formats)};
      const int group = dim == 2 && scaling == Scaling::mx                   ? 32
                        : dim == 2 || (dim == 1 && scaling == Scaling::tile) ? 128
                                                                             : 1;
      Shape shape{2, 3, 131};
      SCOPED_TRACE(describe(shape, recipe) + " on " + std::to_string(dim));
      std::deque<Held> held;
      std::vector<StridedScaledTensor> inputs;
      std::vector<ScaledTensor> outputs;
      std::vector<Bytes> values;
      for (const int length : {group, 0, 2 * group, 5, 0}) {
        shape[dim] = length;
        const Floats wide = sampler.values(numel(shape), DType::f32);
        held.emplace_back(stream, oracle::quantize(wide, shape, recipe), shape, recipe);
        inputs.push_back(held.back().view());
        values.push_back(held.back().values());
        outputs.push_back(held.emplace_back(stream, shape, recipe).tensor);
      }

      const Held whole(stream, concat_shape(inputs, dim), recipe);
      concat(inputs, dim, whole.tensor, stream);
      EXPECT_TRUE(same(whole.values(), interleave(values, shape, dim)));
      split(whole.view(), dim, outputs, stream);
      for (std::size_t i = 0; i < values.size(); ++i) {
        EXPECT_TRUE(same(held[2 * i + 1].values(), values[i])) << "output " << i;
      }
    }
  }
}

TEST_P(Concat, GroupsAcrossTheDimensionAreShared) {
  for (const Scaling scaling : {Scaling::tensor, Scaling::row}) {
    const Recipe recipe{scaling};
    const Shape shape{2, 3};
    const Held whole(stream, oracle::quantize({1, 2, 4, 16, 8, 1}, shape, recipe), shape, recipe);
    const Held left(stream, {2, 1}, recipe);
    const Held right(stream, {2, 2}, recipe);
    const ScaledTensor nothing{nullptr, nullptr, {2, 0}, recipe};
    split(whole.view(), 1, std::vector{left.tensor, nothing, right.tensor}, stream);
    EXPECT_EQ(oracle::load(left.values(), DType::f32), (Floats{1, 16}));
    EXPECT_EQ(oracle::load(right.values(), DType::f32), (Floats{2, 4, 8, 1}));

    const Held again(stream, shape, recipe);
    const Held unrelated(stream, {2, 0}, recipe);
    std::vector inputs{unrelated.view(), left.view(), right.view()};
    EXPECT_TRUE(throws<InvalidArgument>("concat: item 2: it has scales of its own",
                                        [&] { concat(inputs, 1, again.tensor, stream); }));
    inputs[2].scale = inputs[1].scale;
    concat(inputs, 1, again.tensor, stream);
    EXPECT_TRUE(same(again.values(), whole.values()));
  }
}

TEST(LocalConcatRefusals, PlainTensors) {
  const Buffer source(Stream::host(), Bytes(32, 1));
  const Buffer target(Stream::host(), 48);
  const Bytes before = target.read();
  const Shape shape{2, 3};
  const StridedTensor good{source.data(), DType::f32, shape};
  const auto refuses = [&](const std::string& text, const StridedTensor& second, int dim = 0) {
    return throws<InvalidArgument>(text, [&] {
      concat(std::vector{good, second}, dim, {target.data(), DType::f32, {4, 3}}, Stream::host());
    });
  };
  const auto with = [&](const Shape& lengths, const Shape& strides = {}) {
    return StridedTensor{source.data(), DType::f32, lengths, strides};
  };
  EXPECT_TRUE(refuses("concat: dim is 2; shape [4, 3] takes -2 to 1", good, 2));
  EXPECT_TRUE(refuses("item 1: shape [2, 4] does not fit [4, 3]", with({2, 4})));
  EXPECT_TRUE(refuses("item 1: shape [6] does not fit", with({6})));
  EXPECT_TRUE(refuses("negative length", with({-1, 3})));
  EXPECT_TRUE(refuses("add up to 3, but the output has 4", with({1, 3})));
  EXPECT_TRUE(refuses("a length of 3 from 2 on runs past", with({3, 3})));
  EXPECT_TRUE(refuses("one for each dimension", with(shape, {1})));
  EXPECT_TRUE(refuses("must not be negative", with(shape, {-3, 1})));
  EXPECT_TRUE(refuses("beyond 2^56", with(shape, {1, std::int64_t{1} << 62})));
  EXPECT_TRUE(refuses("the dtype is i32, but the output has f32", {good.data, DType::i32, shape}));
  EXPECT_TRUE(refuses("data is null", {nullptr, DType::f32, shape}));
  EXPECT_TRUE(refuses("alignment of 4", {source.data() + 2, DType::f32, shape}));
  EXPECT_TRUE(refuses("overlaps the output's data", {target.data() + 44, DType::f32, shape}));

  const Tensor row{target.data(), DType::f32, {1, 3}};
  EXPECT_TRUE(throws<InvalidArgument>(
      "split: output of item", [&] { split(good, 0, std::vector{row, row}, Stream::host()); }));
  EXPECT_TRUE(throws<Error>("CUDA", [&] {
    split(good, 0, std::vector{Tensor{target.data(), DType::f32, shape}}, Stream::cuda(99));
  }));
  EXPECT_TRUE(throws<InvalidArgument>("no inputs",
                                      [] { concat_shape(std::span<const StridedTensor>(), 0); }));
  EXPECT_EQ(target.read(), before);
}

TEST(LocalConcatRefusals, ScaledTensors) {
  const Stream host = Stream::host();
  const auto refuses = [&](const std::string& text, Recipe first, Recipe second, int dim) {
    const Held a(host, {100, 100}, first);
    const Held b(host, {100, 100}, second);
    const std::vector inputs{a.view(), b.view()};
    const Held output(host, concat_shape(inputs, dim), first);
    return throws<InvalidArgument>(text, [&] { concat(inputs, dim, output.tensor, host); });
  };
  EXPECT_TRUE(refuses("a multiple of 128", {Scaling::block}, {Scaling::block}, 1));
  EXPECT_TRUE(refuses("a multiple of 32", {Scaling::mx}, {Scaling::mx}, 1));
  EXPECT_TRUE(refuses("starts at 100 in dimension 0", {Scaling::tile}, {Scaling::tile}, 0));
  EXPECT_TRUE(refuses("use row, block or mx", {Scaling::tensor}, {Scaling::tensor}, 0));
  EXPECT_TRUE(refuses("use block scaling", {Scaling::row}, {Scaling::row}, 1));
  EXPECT_TRUE(refuses("is row e4m3fn, not block e4m3fn", {Scaling::block}, {Scaling::row}, 0));
  EXPECT_TRUE(refuses("is block e5m2, not", {}, {Scaling::block, DType::e5m2}, 0));
  EXPECT_TRUE(refuses("with pow2, not", {}, {Scaling::block, DType::e4m3fn, true}, 0));

  const Held input(host, {2, 8}, {});
  Held output(host, {2, 8}, {});
  const auto splits = [&] { split(input.view(), 0, std::span(&output.tensor, 1), host); };
  output.tensor.scale = input.codes.data() + 3;
  EXPECT_TRUE(throws<InvalidArgument>("overlaps the input's data", splits));
  output.tensor.scale = nullptr;
  EXPECT_TRUE(throws<InvalidArgument>("scale is null", splits));
}

}  // namespace
}  // namespace fp8comm::test
