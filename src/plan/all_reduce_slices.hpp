#pragma once

#include <algorithm>

#include "kernels/piece.hpp"
#include "src/plan/call_spec.hpp"

// Which rank sums which slice of a tensor in an all-reduce.

namespace fp8comm::detail {

/// A tensor as its groups allow it to be cut: flat, or by rows, bands or matrices.
struct Cuttable {
  Index whole;
  int axis;
  std::int64_t step;
};

inline Cuttable cuttable(const Shape& shape, const Encoding& encoding) {
  const Index extent = extent_of(shape);
  const Scaling scaling = encoding.recipe.scaling;
  if (has_row_groups(scaling)) return {{1, 1, row_count(extent), extent[kColumnAxis]}, kRowAxis, 1};
  if (!has_tile_groups(scaling)) return {{1, 1, 1, volume(extent)}, kColumnAxis, kBlock};
  return extent[kMatrixAxis] > 1 ? Cuttable{extent, kMatrixAxis, 1}
                                 : Cuttable{extent, kRowAxis, group_extent(scaling)[kRowAxis]};
}

/// Near-equal slices. What is left over goes to other ranks for each item, so that a list of small
/// tensors does not all fall to one.
inline TensorSpec spread(const Cuttable& tensor, std::size_t item, int size) {
  TensorSpec spec{{}, tensor.whole, tensor.axis};
  const std::int64_t length = tensor.whole[tensor.axis];
  const std::int64_t steps = ceil_div(length, tensor.step);
  const auto phase = static_cast<std::int64_t>(item % size);
  for (int rank = 0; rank <= size; ++rank) {
    const std::int64_t before = steps / size * rank + (steps % size * rank + phase) / size;
    spec.bounds.push_back(std::min(length, before * tensor.step));
  }
  return spec;
}

}  // namespace fp8comm::detail
