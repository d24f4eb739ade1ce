#include "src/plan/call_spec.hpp"

#include <algorithm>

#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {

Box TensorSpec::box_of(int rank) const {
  Box box{{}, whole};
  box.origin[axis] = bounds[rank];
  box.extent[axis] = bounds[rank + 1] - bounds[rank];
  return box;
}

bool TensorSpec::has_dense_shards() const {
  return std::all_of(whole.begin(), whole.begin() + axis, [](auto length) { return length == 1; });
}

std::vector<std::size_t> TensorSpec::byte_offsets(std::size_t width) const {
  std::vector<std::size_t> offsets(bounds.begin(), bounds.end());
  for (std::size_t& offset : offsets) offset *= dense_strides(whole)[axis] * width;
  return offsets;
}

std::vector<std::int64_t> TensorSpec::cuts() const {
  std::vector<std::int64_t> result;
  if (volume(whole) == 0) return result;
  const std::int64_t group = group_extent(recipe.scaling)[axis];
  for (const std::int64_t bound : bounds) {
    if (bound % group != 0 && bound != whole[axis]) result.push_back(bound);
  }
  return result;
}

TensorSpec divide(const Shape& shape, int dim, std::span<const std::int64_t> sizes, int ranks,
                  Names names) {
  numel(shape);
  FP8COMM_REQUIRE(!shape.empty(), "{} has no dimensions to divide; give it shape [1]",
                  names.tensor);
  const std::int64_t length = shape[dim];
  FP8COMM_REQUIRE(!sizes.empty() || length % ranks == 0,
                  "{} has length {} along dim {}, which {} ranks cannot share evenly; give {}",
                  names.tensor, length, dim, ranks, names.sizes);
  FP8COMM_REQUIRE(sizes.empty() || std::ssize(sizes) == ranks,
                  "{} has {} entries; it takes one for each of the {} ranks", names.sizes,
                  sizes.size(), ranks);
  TensorSpec spec;
  spec.shape = shape;
  spec.dim = dim;
  std::vector<std::int64_t>& bounds = spec.bounds;
  bounds.resize(ranks + 1);
  bool fits = true;
  for (int rank = 0; rank < ranks && fits; ++rank) {
    const std::int64_t part = sizes.empty() ? length / ranks : sizes[rank];
    fits = part >= 0 && part <= length - bounds[rank];
    if (fits) bounds[rank + 1] = bounds[rank] + part;
  }
  FP8COMM_REQUIRE(
      fits && bounds.back() == length,
      "{} is {}; it takes lengths of 0 or more that add up to {}, {}'s length along dim {}",
      names.sizes, describe(sizes), length, names.tensor, dim);

  spec.axis = std::max(kMatrixAxis, 4 - (static_cast<int>(shape.size()) - dim));
  spec.whole = extent_of(shape, spec.axis == kMatrixAxis ? dim : 0);
  // The axis that counts matrices takes in the dimensions behind `dim` too.
  const std::int64_t behind = length == 0 ? 0 : spec.whole[spec.axis] / length;
  for (std::int64_t& bound : bounds) bound *= behind;
  return spec;
}

TensorSpec give_to_root(const Index& whole, int root, int ranks) {
  TensorSpec spec{{}, whole, kMatrixAxis};
  spec.bounds.resize(root + 1, 0);
  spec.bounds.resize(ranks + 1, whole[kMatrixAxis]);
  return spec;
}

Shape shard_shape(Shape whole, int dim, std::span<const std::int64_t> sizes, int rank, int ranks) {
  whole[dim] = sizes.empty() ? whole[dim] / ranks : sizes[rank];
  return whole;
}

bool CallSpec::has_header() const {
  return always_has_header || std::ranges::any_of(items, [](const TensorSpec& item) {
           return item.source != Source::bytes;
         });
}

bool CallSpec::is_stochastic() const {
  return std::ranges::any_of(items, [](const TensorSpec& item) {
    return item.source == Source::quantize && item.recipe.stochastic;
  });
}

}  // namespace fp8comm::detail
