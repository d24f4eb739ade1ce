#pragma once

#include <cstdint>
#include <vector>

#include "fp8comm/dtype.hpp"
#include "fp8comm/recipe.hpp"

namespace fp8comm {

using Shape = std::vector<std::int64_t>;

/// Throws InvalidArgument for a negative length, over 64 dimensions, or a count beyond 2^56.
std::int64_t numel(const Shape& shape);

/// The shape of the scales of a tensor. Throws InvalidArgument for `tile` under two dimensions.
Shape scale_shape(const Shape& shape, Scaling scaling);

// These are views of dense row-major memory, and own nothing. A pointer needs only its element's
// alignment, and may be null where there are no elements.
//
// A call takes up to 2^20 items and 2^42 bytes of tensors, each of up to 64 dimensions. Beyond that
// it throws InvalidArgument.

struct ConstTensor {
  const void* data = nullptr;
  DType dtype = DType::f32;
  Shape shape;
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::f32;
  Shape shape;

  operator ConstTensor() const { return {data, dtype, shape}; }
};

/// Codes of recipe.dtype, and the multipliers that decode them, which have scale_shape() and
/// scale_dtype().
///
/// Only quantize() and dequantize() take one of e2m3 or e2m1. A row of C such codes has
/// ceil(C * bits / 8) bytes, which are filled from the low bits up.
struct ConstScaledTensor {
  const void* data = nullptr;
  const void* scale = nullptr;
  Shape shape;
  Recipe recipe;
};

struct ScaledTensor {
  void* data = nullptr;
  void* scale = nullptr;
  Shape shape;
  Recipe recipe;

  operator ConstScaledTensor() const { return {data, scale, shape, recipe}; }
};

}  // namespace fp8comm
