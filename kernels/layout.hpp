#pragma once

#include <array>
#include <cstdint>

#include "fp8comm/tensor.hpp"
#include "kernels/numerics.hpp"

// Every tensor is seen with four axes: two that count matrices, then rows and columns. A shard
// along any dimension, and any part of one, is then a box.

namespace fp8comm::detail {

using Index = std::array<std::int64_t, 4>;

constexpr int kMatrixAxis = 1;
constexpr int kRowAxis = 2;
constexpr int kColumnAxis = 3;

constexpr std::int64_t kBlock = 128;
constexpr std::int64_t kMxBlock = 32;
constexpr std::int64_t kUnbounded = std::int64_t{1} << 62;

struct Box {
  Index origin{};
  Index extent{};
};

template <class T>
FP8COMM_BOTH constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FP8COMM_BOTH constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

FP8COMM_BOTH std::int64_t volume(const Index& extent) {
  return extent[0] * extent[1] * extent[2] * extent[3];
}

FP8COMM_BOTH std::int64_t dot(const Index& a, const Index& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

FP8COMM_BOTH Index dense_strides(const Index& extent) {
  return {extent[1] * extent[2] * extent[3], extent[2] * extent[3], extent[3], 1};
}

/// The extent of one scale group.
FP8COMM_BOTH Index group_extent(Scaling scaling) {
  switch (scaling) {
    case Scaling::tensor:
      return {kUnbounded, kUnbounded, kUnbounded, kUnbounded};
    case Scaling::row:
      return {1, 1, 1, kUnbounded};
    case Scaling::tile:
      return {1, 1, kBlock, kBlock};
    case Scaling::mx:
      return {1, 1, 1, kMxBlock};
    default:
      return {1, 1, 1, kBlock};
  }
}

/// The group that holds an element. This and group_counts() divide only by constants.
FP8COMM_BOTH Index group_at(const Index& at, Scaling scaling) {
  switch (scaling) {
    case Scaling::tensor:
      return {0, 0, 0, 0};
    case Scaling::row:
      return {at[0], at[1], at[2], 0};
    case Scaling::tile:
      return {at[0], at[1], at[2] / kBlock, at[3] / kBlock};
    case Scaling::mx:
      return {at[0], at[1], at[2], at[3] / kMxBlock};
    default:
      return {at[0], at[1], at[2], at[3] / kBlock};
  }
}

/// The extent of the scales. An unbounded group exists even where it holds nothing.
FP8COMM_BOTH Index group_counts(const Index& extent, Scaling scaling) {
  switch (scaling) {
    case Scaling::tensor:
      return {1, 1, 1, 1};
    case Scaling::row:
      return {extent[0], extent[1], extent[2], 1};
    case Scaling::tile:
      return {extent[0], extent[1], ceil_div(extent[2], kBlock), ceil_div(extent[3], kBlock)};
    case Scaling::mx:
      return {extent[0], extent[1], extent[2], ceil_div(extent[3], kMxBlock)};
    default:
      return {extent[0], extent[1], extent[2], ceil_div(extent[3], kBlock)};
  }
}

FP8COMM_BOTH std::int64_t scale_bytes(const Index& extent, Scaling scaling) {
  return volume(group_counts(extent, scaling)) * (scaling == Scaling::mx ? 1 : 4);
}

/// The four axes of `shape`. Its first `outer_dims` dimensions make up the first axis.
Index extent_of(const Shape& shape, int outer_dims = 0);

}  // namespace fp8comm::detail
