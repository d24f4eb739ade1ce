#include "tests/kernels/cast_check.hpp"

namespace fp8comm::test {
namespace {

struct Memory {
  Memory(const CastCase& c, Stream stream)
      : groups(numel(scale_shape(c.shape, c.recipe.scaling))),
        input(stream, oracle::store(c.values, c.input), c.input_offset),
        given(stream, oracle::store(c.amax.value_or(Floats{}), DType::f32)),
        amax(stream, groups * sizeof(float), 4),
        codes(stream, oracle::pack(Bytes(c.values.size()), c.shape, c.recipe.dtype).size(),
              c.code_offset),
        scales(stream, groups * size_of(scale_dtype(c.recipe.scaling)), c.scale_offset),
        output(stream, c.values.size() * size_of(c.output), c.output_offset) {}

  std::size_t groups;
  Buffer input;
  Buffer given;
  Buffer amax;
  Buffer codes;
  Buffer scales;
  Buffer output;
};

}  // namespace

std::vector<CastResult> check_casts(std::span<const CastCase> cases, Stream stream) {
  std::vector<Memory> memories;
  std::vector<AmaxItem> to_measure;
  std::vector<QuantizeItem> to_quantize;
  std::vector<DequantizeItem> to_dequantize;
  for (const CastCase& c : cases) {
    const Memory& memory = memories.emplace_back(c, stream);
    const ConstTensor input{memory.input.data(), c.input, c.shape};
    const ScaledTensor scaled{memory.codes.data(), memory.scales.data(), c.shape, c.recipe};
    const Tensor output{memory.output.data(), c.output, c.shape};
    to_measure.push_back({input, c.recipe.scaling, reinterpret_cast<float*>(memory.amax.data())});
    to_quantize.push_back({input, scaled, reinterpret_cast<float*>(memory.given.data())});
    to_dequantize.push_back({scaled, output});
  }
  amax(to_measure, stream);
  quantize(to_quantize, stream);
  dequantize(to_dequantize, stream);

  std::vector<CastResult> results(cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const CastCase& c = cases[i];
    SCOPED_TRACE(testing::Message()
                 << "item " << i << ": " << describe(c.shape, c.recipe) << ", " << name(c.input)
                 << " to " << name(c.output) << (c.amax ? ", amax given" : "") << ", offsets "
                 << c.input_offset << " " << c.code_offset << " " << c.output_offset);
    const Floats most = oracle::amax(c.values, c.shape, c.recipe.scaling);
    const Quantized expected = oracle::quantize(c.values, c.shape, c.recipe, c.amax.value_or(most));
    const Bytes output = memories[i].output.read();
    results[i].quantized.codes = memories[i].codes.read();
    results[i].quantized.scales = memories[i].scales.read();
    results[i].decoded = oracle::load(output, c.output);
    EXPECT_TRUE(same(memories[i].amax.read(), oracle::store(most, DType::f32))) << "amax";
    EXPECT_TRUE(same(results[i].quantized.scales, expected.scales)) << "scales";
    EXPECT_TRUE(
        same(results[i].quantized.codes, oracle::pack(expected.codes, c.shape, c.recipe.dtype)))
        << "codes";
    EXPECT_TRUE(same(output, oracle::dequantize(expected, c.shape, c.recipe, c.output)))
        << "output";
  }
  return results;
}

Floats check_dequantize(const Quantized& input, const Shape& shape, const Recipe& recipe,
                        DType dtype, Stream stream) {
  const Buffer codes(stream, oracle::pack(input.codes, shape, recipe.dtype));
  const Buffer scales(stream, input.scales);
  const Buffer output(stream, input.codes.size() * size_of(dtype));
  const ConstScaledTensor scaled{codes.data(), scales.data(), shape, recipe};
  const Tensor wide{output.data(), dtype, shape};
  dequantize({scaled, wide}, stream);
  EXPECT_TRUE(same(output.read(), oracle::dequantize(input, shape, recipe, dtype)))
      << describe(shape, recipe) << " to " << name(dtype);
  return oracle::load(output.read(), dtype);
}

}  // namespace fp8comm::test
