#pragma once

#include <array>
#include <cstdint>

#include "fp8comm/tensor.hpp"
#include "kernels/scalings.hpp"

// Where elements and scales lie. Every tensor is seen with four axes: two that count matrices, then
// rows and columns. A shard along any dimension, and any part of one, is then a box.

namespace fp8comm::detail {

/// A position, an extent or strides, with one entry for each axis.
using Index = std::array<std::int64_t, 4>;

constexpr int kMatrixAxis = 1;
constexpr int kRowAxis = 2;
constexpr int kColumnAxis = 3;

struct Box {
  Index origin{};
  Index extent{};
};

template <class T>
FP8COMM_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FP8COMM_HOST_DEVICE constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

FP8COMM_HOST_DEVICE std::int64_t volume(const Index& extent) {
  return extent[0] * extent[1] * extent[2] * extent[3];
}

FP8COMM_HOST_DEVICE std::int64_t dot(const Index& a, const Index& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

FP8COMM_HOST_DEVICE Index dense_strides(const Index& extent) {
  return {extent[1] * extent[2] * extent[3], extent[2] * extent[3], extent[3], 1};
}

/// The rows of all matrices together.
FP8COMM_HOST_DEVICE std::int64_t row_count(const Index& extent) {
  return extent[0] * extent[1] * extent[2];
}

/// The position of the first element of a row, with rows counted through all matrices.
FP8COMM_HOST_DEVICE Index row_start(const Index& extent, std::int64_t row) {
  if (row < extent[2]) return {0, 0, row, 0};
  const std::int64_t matrix = row / extent[2];
  const std::int64_t outer = matrix / extent[1];
  return {outer, matrix - outer * extent[1], row - matrix * extent[2], 0};
}

/// The four axes of `shape`. Its first `outer_dims` dimensions make up the first axis.
inline Index extent_of(const Shape& shape, int outer_dims = 0) {
  Index extent = {1, 1, 1, 1};
  const int dims = static_cast<int>(shape.size());
  for (int dim = 0; dim < dims; ++dim) {
    extent[dim < outer_dims ? 0 : std::max(kMatrixAxis, 4 - (dims - dim))] *= shape[dim];
  }
  return extent;
}

/// Applies `function` to each entry of `index` and the length of a scale group along that axis.
/// The length is a constant, so that a division by it is cheap.
template <class Function>
FP8COMM_HOST_DEVICE Index map_axes(const Index& index, Scaling scaling, Function function) {
  return visit_scaling(scaling, [&]<class Tag>(Tag) {
    constexpr ScalingRow kGroup = Tag::kRow;
    return Index{function(index[0], kGroup.matrices), function(index[1], kGroup.matrices),
                 function(index[2], kGroup.rows), function(index[3], kGroup.columns)};
  });
}

/// The extent of one scale group.
FP8COMM_HOST_DEVICE Index group_extent(Scaling scaling) {
  return map_axes({}, scaling, [](std::int64_t, std::int64_t group) { return group; });
}

/// The position, among the scales, of the group that holds the element `at`.
FP8COMM_HOST_DEVICE Index group_at(const Index& at, Scaling scaling) {
  return map_axes(at, scaling, [](std::int64_t position, std::int64_t group) {
    return group == kUnbounded ? 0 : position / group;
  });
}

/// The extent of the scales. An unbounded group exists even where it holds nothing.
FP8COMM_HOST_DEVICE Index group_counts(const Index& extent, Scaling scaling) {
  return map_axes(extent, scaling, [](std::int64_t length, std::int64_t group) {
    return group == kUnbounded ? 1 : ceil_div(length, group);
  });
}

FP8COMM_HOST_DEVICE std::int64_t scale_bytes(const Index& extent, Scaling scaling) {
  return volume(group_counts(extent, scaling)) * scale_width(scaling);
}

}  // namespace fp8comm::detail
