#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fp8comm {

enum class DType : std::uint8_t {
  f32,
  bf16,
  f16,
  e4m3fn,
  e5m2,
  e4m3fnuz,
  e5m2fnuz,
  e8m0fnu,
  e2m1fn_x2,  ///< Two 4-bit floats in a byte, counted as one element.
  u8,
  i8,
  i32,
  i64,
  f64,
  // Formats for recipes. They have no NaN or Inf.
  e2m5,  ///< An FP8 with more precision and less range.
  e2m3,  ///< OCP's FP6.
  e2m1,  ///< OCP's FP4.
};

/// Bytes in one element. Throws InvalidArgument for e2m3 and e2m1, whose codes share bytes.
std::size_t size_of(DType dtype);

/// The enumerator's own spelling.
std::string_view name(DType dtype);

}  // namespace fp8comm
