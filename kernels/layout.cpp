#include "kernels/layout.hpp"

#include <algorithm>

#include "src/runtime/arguments.hpp"
#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {

std::int64_t numel(const Shape& shape) {
  FP8COMM_REQUIRE(shape.size() <= detail::limits::kDimensions,
                  "a shape has {} dimensions; the limit is {}", shape.size(),
                  detail::limits::kDimensions);
  // Zeros are left out of the bound, so that no stride can overflow either.
  constexpr std::int64_t kMost = std::int64_t{1} << 56;
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t length : shape) {
    FP8COMM_REQUIRE(length >= 0, "shape {} has a negative length", detail::describe(shape));
    empty |= length == 0;
    const bool wrapped = __builtin_mul_overflow(count, std::max<std::int64_t>(length, 1), &count);
    FP8COMM_REQUIRE(!wrapped && count <= kMost, "shape {} is beyond the limit of 2^56 elements",
                    detail::describe(shape));
  }
  return empty ? 0 : count;
}

DType scale_dtype(Scaling scaling) { return scaling == Scaling::mx ? DType::e8m0fnu : DType::f32; }

Shape scale_shape(const Shape& shape, Scaling scaling) {
  name(scaling);
  numel(shape);
  FP8COMM_REQUIRE(scaling != Scaling::tile || shape.size() >= 2,
                  "tile scaling needs two dimensions, but the shape is {}; use block",
                  detail::describe(shape));
  if (scaling == Scaling::tensor) return {};
  const detail::Index counts = detail::group_counts(detail::extent_of(shape), scaling);
  Shape result = shape;
  if (!result.empty()) result.back() = counts[detail::kColumnAxis];
  if (result.size() >= 2) result[result.size() - 2] = counts[detail::kRowAxis];
  return result;
}

detail::Index detail::extent_of(const Shape& shape, int outer_dims) {
  Index extent = {1, 1, 1, 1};
  const int dims = static_cast<int>(shape.size());
  for (int dim = 0; dim < dims; ++dim) {
    extent[dim < outer_dims ? 0 : std::max(kMatrixAxis, 4 - (dims - dim))] *= shape[dim];
  }
  return extent;
}

}  // namespace fp8comm
