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

/// Rounds to f32, bf16, f16 or a narrower format. A finite value saturates. Here and below, a code
/// of under 8 bits has a byte to itself.
Bytes store(const Floats& values, DType dtype);
Floats load(const Bytes& bytes, DType dtype);

int bits_of(DType dtype);
double largest_of(DType dtype);

/// The memory of a ScaledTensor with these codes.
Bytes pack(const Bytes& codes, const Shape& shape, DType dtype);

Floats amax(const Floats& values, const Shape& shape, Scaling scaling);

Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe,
                   const Floats& amax);
Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe);

Bytes dequantize(const Quantized& input, const Shape& shape, const Recipe& recipe, DType dtype);

}  // namespace oracle
}  // namespace fp8comm::test
