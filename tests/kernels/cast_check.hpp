#pragma once

#include <optional>
#include <span>

#include "tests/support/buffer.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {

struct CastCase {
  Floats values;
  Shape shape;
  Recipe recipe;
  DType input = DType::f32;
  DType output = DType::f32;
  std::optional<Floats> amax;
  std::size_t input_offset = 0;
  std::size_t code_offset = 0;
  std::size_t scale_offset = 0;
  std::size_t output_offset = 0;
};

struct CastResult {
  Quantized quantized;
  Floats decoded;
};

/// Runs amax, quantize and dequantize, each once for all cases, and compares with the oracle.
std::vector<CastResult> check_casts(std::span<const CastCase> cases, Stream stream);

inline CastResult check_cast(const CastCase& one, Stream stream) {
  return check_casts(std::span(&one, 1), stream)[0];
}

/// Dequantizes given codes and scales, and compares with the oracle.
Floats check_dequantize(const Quantized& input, const Shape& shape, const Recipe& recipe,
                        DType dtype, Stream stream);

}  // namespace fp8comm::test
