#include "tests/fsdp/model.hpp"

namespace fp8comm::test {

fsdp::Parameter& Model::add(const Shape& shape, Floats content) {
  values.push_back(content.empty() ? pattern(numel(shape)) : std::move(content));
  parameters.push_back({.name = std::to_string(parameters.size()), .shape = shape});
  return parameters.back();
}

fsdp::Unit Model::make_unit(Communicator& communicator, Stream stream) const {
  fsdp::Unit unit(communicator, "layer", parameters, recipes, stream);
  load(unit, stream);
  return unit;
}

void Model::load(fsdp::Unit& unit, Stream stream) const {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const fsdp::Parameter& parameter = parameters[i];
    const Buffer whole(stream, oracle::store(values[i], parameter.shard_dtype));
    unit.load(parameter.name, {whole.data(), parameter.shard_dtype, parameter.shape}, stream);
  }
}

void Model::check_weights(fsdp::Unit& unit, Stream stream) const {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const fsdp::Parameter& parameter = parameters[i];
    const Recipe recipe = recipes.weights.value_or(Recipe{});
    SCOPED_TRACE(describe(parameter.shape, recipe) + " dim " + std::to_string(parameter.dim));
    if (parameter.keep_fp8) {
      const Quantized expected = oracle::quantize(values[i], parameter.shape, recipe);
      const ConstScaledTensor weight = unit.scaled_weight(parameter.name, stream);
      EXPECT_TRUE(same(read(weight.data, expected.codes.size(), stream), expected.codes));
      EXPECT_TRUE(same(read(weight.scale, expected.scales.size(), stream), expected.scales));
      continue;
    }
    const ConstTensor weight = unit.weight(parameter.name, stream);
    EXPECT_EQ(weight.shape, parameter.shape);
    const Bytes expected =
        is_quantized(parameter, parameter.dtype, recipes.weights)
            ? oracle::dequantize(oracle::quantize(values[i], parameter.shape, recipe),
                                 parameter.shape, recipe, parameter.dtype)
            : oracle::store(values[i], parameter.dtype);
    EXPECT_TRUE(same(oracle::store(read(weight, stream), parameter.dtype), expected));
  }
}

Model random_model(Sampler& sampler, int parameters) {
  Model model;
  model.recipes = {sampler.recipe(), sampler.recipe()};
  for (int i = 0; i < parameters; ++i) {
    const Shape shape = sampler.shape(1, 40000);
    fsdp::Parameter& parameter = model.add(shape);
    parameter.dim = static_cast<int>(sampler.below(2) * sampler.below(std::ssize(shape)));
    parameter.dtype = sampler.pick(kWideTypes);
    parameter.shard_dtype = sampler.below(2) == 0 ? DType::f32 : parameter.dtype;
    parameter.exempt = sampler.below(5) == 0;
    parameter.keep_fp8 = !parameter.exempt && shape.size() > 1 && sampler.below(4) == 0 &&
                         !is_narrow(*model.recipes.weights);
    model.values.back() = sampler.values(numel(shape), parameter.dtype);
  }
  return model;
}

bool is_quantized(const fsdp::Parameter& parameter, DType wide,
                  const std::optional<Recipe>& recipe) {
  const Shape& shape = parameter.shape;
  if (!recipe || parameter.exempt || parameter.role == fsdp::Role::buffer || shape.size() < 2)
    return false;
  const Quantized zeros = oracle::quantize(Floats(numel(shape)), shape, *recipe);
  return oracle::pack(zeros.codes, shape, recipe->dtype).size() + zeros.scales.size() <
         numel(shape) * size_of(wide);
}

std::pair<Floats, Shape> shard_of(const Floats& whole, const fsdp::Parameter& parameter, int rank,
                                  int ranks) {
  Shape shape = parameter.shape;
  const std::int64_t length = shape[parameter.dim];
  const std::int64_t most = (length + ranks - 1) / ranks;
  const std::int64_t inner = numel(Shape(shape.begin() + parameter.dim + 1, shape.end()));
  Floats shard;
  for (std::int64_t i = 0; i < std::ssize(whole); ++i) {
    if (i / inner % length / most == rank) shard.push_back(whole[i]);
  }
  shape[parameter.dim] = std::min(length, most * (rank + 1)) - std::min(length, most * rank);
  return {shard, shape};
}

Bytes read(const void* data, std::size_t bytes, Stream stream) {
  Bytes result(bytes);
  detail::copy_bytes(result.data(), data, bytes, stream);
  detail::synchronize(stream);
  return result;
}

Floats read(const ConstTensor& tensor, Stream stream) {
  return oracle::load(read(tensor.data, numel(tensor.shape) * size_of(tensor.dtype), stream),
                      tensor.dtype);
}

void write(const Tensor& tensor, const Floats& values, Stream stream) {
  const Bytes bytes = oracle::store(values, tensor.dtype);
  detail::copy_bytes(tensor.data, bytes.data(), bytes.size(), stream);
  detail::synchronize(stream);
}

}  // namespace fp8comm::test
