#include "tests/collectives/gather_check.hpp"

#include <algorithm>
#include <numeric>

namespace fp8comm::test {

Gathering::Gathering(GatherCase gathered, const Communicator& communicator, Stream stream)
    : case_(std::move(gathered)), sizes_(case_.sizes) {
  const GatherCase& c = case_;
  item.dim = c.dim;
  item.sizes = c.sizes;
  if (c.dim < 0) case_.dim += static_cast<int>(c.shape.size());
  sizes_.resize(communicator.size(), c.shape[c.dim] / communicator.size());
  if (c.form == Form::round_trip) item.recipe = c.recipe;

  const int rank = communicator.rank();
  if (c.form == Form::dequantize || c.form == Form::scaled) {
    const Quantized quantized = quantized_shard(rank);
    shard_.emplace(stream, quantized.codes, c.input_offset);
    shard_scale_.emplace(stream, quantized.scales, 4);
    item.shard =
        ConstScaledTensor{shard_->data(), shard_scale_->data(), shard_shape(rank), c.recipe};
  } else {
    shard_.emplace(stream, slice(oracle::store(c.values, c.input), c.input, rank), c.input_offset);
    item.shard = ConstTensor{shard_->data(), c.input, shard_shape(rank)};
  }
  if (c.form == Form::quantize || c.form == Form::scaled) {
    const Scaling scaling = c.recipe.scaling;
    whole_.emplace(stream, c.values.size(), c.output_offset);
    whole_scale_.emplace(stream,
                         numel(scale_shape(c.shape, scaling)) * size_of(scale_dtype(scaling)), 8);
    item.whole = ScaledTensor{whole_->data(), whole_scale_->data(), c.shape, c.recipe};
  } else {
    whole_.emplace(stream, c.values.size() * size_of(c.output), c.output_offset);
    item.whole = Tensor{whole_->data(), c.output, c.shape};
  }
}

void Gathering::check() const {
  const GatherCase& c = case_;
  SCOPED_TRACE(testing::Message() << describe(c.shape, c.recipe) << ", form "
                                  << static_cast<int>(c.form) << ", dim " << c.dim << ", sizes "
                                  << testing::PrintToString(sizes_));
  const Bytes whole = whole_->read();
  if (c.form == Form::bytes) {
    EXPECT_TRUE(same(whole, oracle::store(c.values, c.input)));
  } else if (c.form == Form::dequantize) {
    for (int rank = 0; rank < std::ssize(sizes_); ++rank) {
      EXPECT_TRUE(
          same(slice(whole, c.output, rank),
               oracle::dequantize(quantized_shard(rank), shard_shape(rank), c.recipe, c.output)));
    }
  } else if (const Quantized expected = oracle::quantize(c.values, c.shape, c.recipe);
             whole_scale_) {
    EXPECT_TRUE(same(whole, expected.codes)) << "codes";
    EXPECT_TRUE(same(whole_scale_->read(), expected.scales)) << "scales";
  } else {
    EXPECT_TRUE(same(whole, oracle::dequantize(expected, c.shape, c.recipe, c.output)));
  }
}

Shape Gathering::shard_shape(int rank) const {
  Shape shape = case_.shape;
  shape[case_.dim] = sizes_[rank];
  return shape;
}

Quantized Gathering::quantized_shard(int rank) const {
  const Bytes shard = slice(oracle::store(case_.values, DType::f32), DType::f32, rank);
  return oracle::quantize(oracle::load(shard, DType::f32), shard_shape(rank), case_.recipe);
}

Bytes Gathering::slice(const Bytes& whole, DType dtype, int rank) const {
  const Shape& shape = case_.shape;
  const std::size_t step =
      size_of(dtype) * numel(Shape(shape.begin() + case_.dim + 1, shape.end()));
  const std::size_t skip = step * std::reduce(sizes_.begin(), sizes_.begin() + rank);
  Bytes result;
  for (std::size_t at = 0; at < whole.size(); at += step * shape[case_.dim]) {
    const std::uint8_t* begin = whole.data() + at + skip;
    result.insert(result.end(), begin, begin + step * sizes_[rank]);
  }
  return result;
}

void check_gathers(std::span<const GatherCase> cases, Communicator& communicator, Stream stream) {
  std::vector<Gathering> gatherings;
  std::vector<GatherItem> items;
  for (const GatherCase& one : cases) {
    items.push_back(gatherings.emplace_back(one, communicator, stream).item);
  }
  communicator.all_gather(items, stream).wait();
  for (const Gathering& gathering : gatherings) gathering.check();
}

std::vector<std::int64_t> chunked(std::int64_t length, int ranks) {
  const std::int64_t most = (length + ranks - 1) / ranks;
  std::vector<std::int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    sizes[rank] = std::clamp<std::int64_t>(length - rank * most, 0, most);
  }
  return sizes;
}

GatherCase pattern_case(const Shape& shape, const Communicator& communicator, Recipe recipe) {
  GatherCase c;
  c.values = pattern(numel(shape));
  c.shape = shape;
  c.recipe = recipe;
  c.sizes = chunked(shape[0], communicator.size());
  return c;
}

GatherCase random_case(Sampler& sampler, int ranks, std::int64_t most_elements) {
  GatherCase c;
  c.form = static_cast<Form>(sampler.below(5));
  c.recipe = sampler.recipe();
  if (is_narrow(c.recipe)) c.form = Form::round_trip;
  c.shape = sampler.shape(c.recipe.scaling == Scaling::tile ? 2 : 1, most_elements);
  const auto dims = static_cast<int>(c.shape.size());
  const auto dim = static_cast<int>(sampler.below(dims));
  c.dim = sampler.below(2) == 0 ? dim : dim - dims;

  // Scaled shards join only where their groups do.
  const std::int64_t length = c.shape[dim];
  std::int64_t step = sampler.below(4) == 0 ? 128 : 1;
  if (c.form == Form::scaled) {
    const bool one_group = c.recipe.scaling == Scaling::tensor ||
                           (c.recipe.scaling == Scaling::row && dim == dims - 1);
    step = one_group ? length + 1 : dim >= dims - 2 ? 128 : 1;
  }
  c.sizes = sampler.sizes(length, ranks, step);
  if (step == 1 && sampler.below(2) == 0) c.sizes = chunked(length, ranks);

  c.input = sampler.pick(kWideTypes);
  c.output = c.form == Form::bytes ? c.input : sampler.pick(kWideTypes);
  c.input_offset = sampler.offset(c.form >= Form::dequantize ? DType::u8 : c.input);
  c.output_offset =
      sampler.offset(c.form == Form::quantize || c.form == Form::scaled ? DType::u8 : c.output);
  c.values = sampler.values(numel(c.shape), c.input);
  return c;
}

void check_random_gathers(Sampler& sampler, Communicator& communicator, Stream stream) {
  std::vector<GatherCase> cases(1 + sampler.below(4));
  for (GatherCase& one : cases) one = random_case(sampler, communicator.size(), 70'000);
  check_gathers(cases, communicator, stream);
}

}  // namespace fp8comm::test
