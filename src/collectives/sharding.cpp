#include "src/collectives/sharding.hpp"

#include <algorithm>

#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {

Box Sharding::box_of(int rank) const {
  Box box{{}, whole};
  box.origin[axis] = bounds[rank];
  box.extent[axis] = bounds[rank + 1] - bounds[rank];
  return box;
}

bool Sharding::has_dense_shards() const {
  return std::all_of(whole.begin(), whole.begin() + axis, [](auto length) { return length == 1; });
}

std::vector<std::size_t> Sharding::byte_offsets(std::size_t width) const {
  std::vector<std::size_t> offsets(bounds.begin(), bounds.end());
  for (std::size_t& offset : offsets) offset *= dense_strides(whole)[axis] * width;
  return offsets;
}

std::vector<std::int64_t> Sharding::cuts() const {
  std::vector<std::int64_t> result;
  if (volume(whole) == 0) return result;
  const std::int64_t group = group_extent(recipe.scaling)[axis];
  for (const std::int64_t bound : bounds) {
    if (bound % group != 0 && bound != whole[axis]) result.push_back(bound);
  }
  return result;
}

Sharding divide(const Shape& shape, int dim, std::span<const std::int64_t> sizes, int ranks,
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
  Sharding sharding;
  std::vector<std::int64_t>& bounds = sharding.bounds;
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

  sharding.axis = std::max(kMatrixAxis, 4 - (static_cast<int>(shape.size()) - dim));
  sharding.whole = extent_of(shape, sharding.axis == kMatrixAxis ? dim : 0);
  // The axis that counts matrices takes in the dimensions behind `dim` too.
  const std::int64_t behind = length == 0 ? 0 : sharding.whole[sharding.axis] / length;
  for (std::int64_t& bound : bounds) bound *= behind;
  return sharding;
}

Sharding give_to_root(const Index& whole, int root, int ranks) {
  Sharding sharding{{}, whole, kMatrixAxis};
  sharding.bounds.resize(root + 1, 0);
  sharding.bounds.resize(ranks + 1, whole[kMatrixAxis]);
  return sharding;
}

Shape shard_shape(Shape whole, int dim, std::span<const std::int64_t> sizes, int rank, int ranks) {
  whole[dim] = sizes.empty() ? whole[dim] / ranks : sizes[rank];
  return whole;
}

void require_rank(int rank, int ranks, std::string_view operation, std::string_view argument) {
  FP8COMM_REQUIRE(rank >= 0 && rank < ranks, "{}: {} is {}; it takes a rank from 0 to {}",
                  operation, argument, rank, ranks - 1);
}

Encoding choose_encoding(const Input& input, const Output& output,
                         const std::optional<Recipe>& recipe, std::string_view from,
                         std::string_view to) {
  const auto* plain_input = std::get_if<ConstTensor>(&input);
  const auto* plain_output = std::get_if<Tensor>(&output);
  const bool both_plain = plain_input != nullptr && plain_output != nullptr;
  if (both_plain && !recipe) {
    FP8COMM_REQUIRE(plain_input->dtype == plain_output->dtype,
                    "{} has dtype {} and {} {}; without a recipe they must be equal", from,
                    name(plain_input->dtype), to, name(plain_output->dtype));
    return {Source::bytes, {}, plain_input->dtype};
  }
  FP8COMM_REQUIRE(both_plain || !recipe,
                  "a scaled tensor brings its own recipe; leave the item's unset");
  if (plain_input != nullptr) require_wide(plain_input->dtype, from);
  if (plain_output != nullptr) require_wide(plain_output->dtype, to);
  const Recipe& chosen = recipe                   ? *recipe
                         : plain_input != nullptr ? std::get<ScaledTensor>(output).recipe
                                                  : std::get<ConstScaledTensor>(input).recipe;
  require_valid(chosen, shape_of(input));
  FP8COMM_REQUIRE(
      plain_output != nullptr || std::get<ScaledTensor>(output).recipe == chosen,
      "{} and {} have different recipes; codes travel as they are, so they must be equal", from,
      to);
  return {plain_input != nullptr ? Source::quantize : Source::scaled, chosen, chosen.dtype};
}

bool is_in_place(const End& shard, const End& whole, const Sharding& sharding, int rank) {
  if (!shard.dtype || shard.dtype != whole.dtype) return false;
  const Box box = sharding.box_of(rank);
  const auto offset =
      reinterpret_cast<std::uintptr_t>(shard.data) - reinterpret_cast<std::uintptr_t>(whole.data);
  return (sharding.has_dense_shards() || box.extent == sharding.whole) &&
         offset == dot(box.origin, dense_strides(sharding.whole)) * size_of(*shard.dtype);
}

void HeaderMaker::add(const Encoding& encoding, std::span<const std::int64_t> shape,
                      std::span<const std::int64_t> bounds, int dim) {
  hash_.add(encoding.source, encoding.dtype, encoding.recipe.scaling, encoding.recipe.pow2,
            shape.size(), dim);
  for (const std::int64_t length : shape) hash_.add(length);
  for (const std::int64_t bound : bounds) hash_.add(bound);
  if (!first_ && encoding.source != Source::bytes) first_ = encoding.recipe;
}

std::optional<Header> HeaderMaker::header() const {
  return first_ ? std::optional(sure_header()) : std::nullopt;
}

Header HeaderMaker::sure_header() const {
  const Recipe recipe = first_.value_or(Recipe{});
  return {0, static_cast<std::uint8_t>(recipe.scaling), static_cast<std::uint8_t>(recipe.dtype),
          recipe.pow2, hash_.value()};
}

}  // namespace fp8comm::detail
