#include <algorithm>

#include "kernels/layout.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/dtypes.hpp"
#include "src/runtime/limits.hpp"

namespace fp8comm {

std::size_t size_of(DType dtype) {
  const std::size_t size = detail::dtype_row(dtype).size;
  if (size == 0) detail::require_whole_bytes(dtype);
  return size;
}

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

DType scale_dtype(Scaling scaling) {
  return detail::row_for(scaling, detail::kScalings, "Scaling").scale;
}

Shape scale_shape(const Shape& shape, Scaling scaling) {
  const std::string_view scaling_name = name(scaling);
  numel(shape);
  FP8COMM_REQUIRE(!detail::has_tile_groups(scaling) || shape.size() >= 2,
                  "{} scaling needs two dimensions, but the shape is {}; use block", scaling_name,
                  detail::describe(shape));
  if (detail::has_one_group(scaling)) return {};
  const detail::Index counts = detail::group_counts(detail::extent_of(shape), scaling);
  Shape result = shape;
  if (!result.empty()) result.back() = counts[detail::kColumnAxis];
  if (result.size() >= 2) result[result.size() - 2] = counts[detail::kRowAxis];
  return result;
}

}  // namespace fp8comm
