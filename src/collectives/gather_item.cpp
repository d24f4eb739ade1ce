#include "src/collectives/gather_item.hpp"

#include <algorithm>

#include "src/runtime/arguments.hpp"
#include "src/runtime/hash.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

template <class Variant>
const Shape& shape_of(const Variant& end) {
  return std::visit([](const auto& tensor) -> const Shape& { return tensor.shape; }, end);
}

template <class Variant>
End end_of(const Variant& end) {
  if (const auto* plain = std::get_if<0>(&end)) return {plain->data, nullptr, plain->dtype};
  return {std::get<1>(end).data, std::get<1>(end).scale};
}

std::vector<std::int64_t> bounds_of(const GatherItem& item, int dim, int size) {
  const std::int64_t length = shape_of(item.whole)[dim];
  FP8COMM_REQUIRE(!item.sizes.empty() || length % size == 0,
                  "the whole has length {} along dim {}, which {} ranks cannot share evenly; give "
                  "sizes",
                  length, dim, size);
  FP8COMM_REQUIRE(item.sizes.empty() || std::ssize(item.sizes) == size,
                  "sizes has {} entries; it takes one for each of the {} ranks", item.sizes.size(),
                  size);
  std::vector<std::int64_t> bounds(size + 1);
  bool fits = true;
  for (int rank = 0; rank < size && fits; ++rank) {
    const std::int64_t part = item.sizes.empty() ? length / size : item.sizes[rank];
    fits = part >= 0 && part <= length - bounds[rank];
    if (fits) bounds[rank + 1] = bounds[rank] + part;
  }
  FP8COMM_REQUIRE(fits && bounds.back() == length,
                  "sizes is {}; it takes lengths of 0 or more that add up to {}, the whole's "
                  "length along dim {}",
                  describe(item.sizes), length, dim);
  return bounds;
}

void divide(const GatherItem& item, int rank, int size, Sharding& sharding) {
  const Shape& whole = shape_of(item.whole);
  numel(whole);
  const int dims = static_cast<int>(whole.size());
  FP8COMM_REQUIRE(dims > 0, "a tensor of no dimensions cannot be gathered; give it shape [1]");
  FP8COMM_REQUIRE(item.dim >= -dims && item.dim < dims, "dim is {}; shape {} takes {} to {}",
                  item.dim, describe(whole), -dims, dims - 1);
  const int dim = item.dim < 0 ? item.dim + dims : item.dim;
  sharding.bounds = bounds_of(item, dim, size);

  Shape expected = whole;
  expected[dim] = sharding.bounds[rank + 1] - sharding.bounds[rank];
  FP8COMM_REQUIRE(shape_of(item.shard) == expected,
                  "the shard has shape {}, but rank {}'s part of {} along dim {} has shape {}",
                  describe(shape_of(item.shard)), rank, describe(whole), dim, describe(expected));

  sharding.axis = std::max(kMatrixAxis, 4 - (dims - dim));
  sharding.whole = extent_of(whole, sharding.axis == kMatrixAxis ? dim : 0);
  // The axis that counts matrices takes in the dimensions behind `dim` too.
  const std::int64_t behind = whole[dim] == 0 ? 0 : sharding.whole[sharding.axis] / whole[dim];
  for (std::int64_t& bound : sharding.bounds) bound *= behind;
}

void choose_encoding(const GatherItem& item, Sharding& sharding) {
  const auto* plain_shard = std::get_if<ConstTensor>(&item.shard);
  const auto* plain_whole = std::get_if<Tensor>(&item.whole);
  if (plain_shard != nullptr && plain_whole != nullptr && !item.recipe) {
    FP8COMM_REQUIRE(plain_shard->dtype == plain_whole->dtype,
                    "the shard has dtype {} and the whole {}; without a recipe they must be equal",
                    name(plain_shard->dtype), name(plain_whole->dtype));
    sharding.width = static_cast<std::int64_t>(size_of(plain_shard->dtype));
    return;
  }
  FP8COMM_REQUIRE(!item.recipe || (plain_shard != nullptr && plain_whole != nullptr),
                  "a scaled tensor brings its own recipe; leave the item's unset");
  if (plain_whole != nullptr) require_wide(plain_whole->dtype, "the whole");
  if (plain_shard != nullptr) {
    sharding.source = Source::quantize;
    sharding.recipe = item.recipe ? *item.recipe : std::get<ScaledTensor>(item.whole).recipe;
    require_wide(plain_shard->dtype, "the shard");
    require_quantizable(sharding.recipe, shape_of(item.whole));
    return;
  }
  sharding.source = Source::scaled;
  sharding.recipe = std::get<ConstScaledTensor>(item.shard).recipe;
  require_valid(sharding.recipe, shape_of(item.whole));
  if (plain_whole != nullptr) return;
  FP8COMM_REQUIRE(std::get<ScaledTensor>(item.whole).recipe == sharding.recipe,
                  "the shard and the whole have different recipes; codes travel as they are, so "
                  "they must be equal");
  FP8COMM_REQUIRE(sharding.cuts().empty(),
                  "the shards' {} scale groups do not line up with the whole's along dim {}; "
                  "gather into a wide dtype, or gather the unquantized shards",
                  name(sharding.recipe.scaling), item.dim);
}

/// Whether a plain shard is this rank's own part of a plain whole.
bool is_in_place(const End& shard, const End& whole, const Sharding& sharding, int rank) {
  if (!shard.dtype || shard.dtype != whole.dtype) return false;
  const Box box = sharding.box_of(rank);
  const auto offset =
      reinterpret_cast<std::uintptr_t>(shard.data) - reinterpret_cast<std::uintptr_t>(whole.data);
  return (sharding.has_dense_shards() || box.extent == sharding.whole) &&
         offset == dot(box.origin, dense_strides(sharding.whole)) * size_of(*shard.dtype);
}

void add_to(Hash& hash, const GatherItem& item, const Sharding& sharding, const End& shard) {
  const Recipe& recipe = sharding.recipe;
  hash.add(sharding.source, sharding.axis, recipe.scaling, recipe.pow2,
           sharding.source == Source::bytes ? *shard.dtype : recipe.dtype,
           shape_of(item.whole).size(), sharding.whole[0]);
  for (const std::int64_t length : shape_of(item.whole)) hash.add(length);
  for (const std::int64_t bound : sharding.bounds) hash.add(bound);
}

}  // namespace

Box Sharding::box_of(int rank) const {
  Box box{{}, whole};
  box.origin[axis] = bounds[rank];
  box.extent[axis] = bounds[rank + 1] - bounds[rank];
  return box;
}

bool Sharding::has_dense_shards() const {
  return std::all_of(whole.begin(), whole.begin() + axis, [](auto length) { return length == 1; });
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

Gather check_gather(std::span<const GatherItem> items, int rank, int size,
                    std::size_t chunk_bytes) {
  Gather gather;
  gather.shardings.resize(items.size());
  Hash hash;
  hash.add(chunk_bytes);
  Footprint footprint("all_gather");
  footprint.check_items(items.size(), [&](std::size_t i) {
    const GatherItem& item = items[i];
    Sharding& sharding = gather.shardings[i];
    divide(item, rank, size, sharding);
    choose_encoding(item, sharding);
    const End& shard = gather.shards.emplace_back(end_of(item.shard));
    const End& whole = gather.wholes.emplace_back(end_of(item.whole));
    std::visit([&](const auto& end) { footprint.add(end, Footprint::kWrite, "whole"); },
               item.whole);
    if (!is_in_place(shard, whole, sharding, rank)) {
      std::visit([&](const auto& end) { footprint.add(end, Footprint::kRead, "shard"); },
                 item.shard);
    }

    add_to(hash, item, sharding, shard);
    if (!gather.header && sharding.source != Source::bytes) {
      const Recipe& recipe = sharding.recipe;
      gather.header = Header{0, static_cast<std::uint8_t>(recipe.scaling),
                             static_cast<std::uint8_t>(recipe.dtype), recipe.pow2};
    }
    gather.original_bytes += volume(sharding.box_of(rank).extent) *
                             size_of(shard.dtype.value_or(whole.dtype.value_or(DType::bf16)));
  });
  if (gather.header) gather.header->layout = hash.value();
  return gather;
}

}  // namespace fp8comm::detail
