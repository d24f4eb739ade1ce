#pragma once

#include <cstdint>
#include <vector>

#include "fp8comm/tensor.hpp"

// docs/numerics.md, worked out slowly in doubles. It shares no code with the kernels.

namespace fp8comm::test {

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

struct Quantized {
  Bytes codes;
  Bytes scales;
};

namespace oracle {

/// Rounds to f32, bf16, f16 or an FP8 format. A finite value saturates.
Bytes store(const Floats& values, DType dtype);
Floats load(const Bytes& bytes, DType dtype);

Floats amax(const Floats& values, const Shape& shape, Scaling scaling);

Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe,
                   const Floats& amax);
Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe);

Bytes dequantize(const Quantized& input, const Shape& shape, const Recipe& recipe, DType dtype);

}  // namespace oracle
}  // namespace fp8comm::test
