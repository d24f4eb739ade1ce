#include "src/collectives/moves.hpp"

#include "fp8comm/cast.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm::detail {
namespace {

Piece piece_at(const Sharding& item, const Place& place) {
  const End& end = place.end;
  if (item.source != Source::bytes && end.dtype) return cast_at(place, item.recipe);
  if (end.dtype && end.dtype != item.dtype)
    return unscaled_piece(end.data, *end.dtype, item.dtype, place.extent, place.box);
  return copy_piece(end.data, item.dtype, place.extent, place.box);
}

void add_moves(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
               const Part& part, std::byte* slot, bool with_scales) {
  pieces.push_back(piece_at(item, place));
  pieces.back().codes = slot + part.codes;
  pieces.back().scales = slot + part.scales;
  if (place.end.dtype || !with_scales) return;
  const Scaling scaling = item.recipe.scaling;
  pieces.push_back(
      copy_piece(place.end.scale, scale_dtype(scaling), group_counts(place.extent, scaling),
                 {group_at(place.box.origin, scaling), group_counts(place.box.extent, scaling)}));
  pieces.back().codes = slot + part.scales;
}

/// Of the parts that share a group, the one at its corner delivers the scale.
bool starts_groups(const Part& part, Scaling scaling) {
  const Index group = group_extent(scaling);
  for (int axis = 0; axis <= kColumnAxis; ++axis) {
    if (part.box.origin[axis] % group[axis] != 0) return false;
  }
  return true;
}

}  // namespace

Place in_whole(const End& whole, const Sharding& item, const Part& part) {
  if (whole.slice_stride == 0) return {whole, item.whole, part.box};
  return in_shard(
      {mutable_bytes(whole.data) + part.rank * whole.slice_stride, nullptr, whole.dtype}, item,
      part);
}

Place in_shard(const End& shard, const Sharding& item, const Part& part) {
  Place place{shard, item.box_of(part.rank).extent, part.box};
  place.box.origin[item.axis] -= item.bounds[part.rank];
  return place;
}

std::byte* address_of(const Place& place) {
  return mutable_bytes(place.end.data) +
         dot(place.box.origin, dense_strides(place.extent)) * size_of(*place.end.dtype);
}

Piece cast_at(const Place& place, const Recipe& recipe) {
  return cast_piece(place.end.data, *place.end.dtype, place.extent, place.box, recipe);
}

void add_packing(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
                 const Part& part, std::byte* slot, const RngStream& rng, bool has_header) {
  add_moves(pieces, item, place, part, slot, true);
  rng.apply(pieces.back(), item, part);
  if (has_header && part.codes == sizeof(Header))
    pieces.back().header = reinterpret_cast<Header*>(slot);
}

void add_unpacking(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
                   const Part& part, std::byte* slot, bool has_header) {
  const std::size_t first = pieces.size();
  add_moves(pieces, item, place, part, slot,
            place.end.scale != nullptr && starts_groups(part, item.recipe.scaling));
  pieces[first].overflows = item.overflows;
  for (std::size_t i = first; has_header && i < pieces.size(); ++i) {
    pieces[i].header = reinterpret_cast<Header*>(slot);
    pieces[i].sender = part.rank;
  }
}

Piece header_check(std::byte* slot, int sender) {
  constexpr Index kNothing = {1, 1, 1, 0};
  Piece piece = copy_piece(slot, DType::u8, kNothing, {{}, kNothing});
  piece.codes = slot + sizeof(Header);
  piece.header = reinterpret_cast<Header*>(slot);
  piece.sender = sender;
  return piece;
}

std::size_t amax_bytes(std::span<const Sharding> items, const Chunk& chunk) {
  std::size_t bytes = 0;
  for (const Part& part : chunk.parts) {
    const Sharding& item = items[part.item];
    if (item.source == Source::quantize &&
        has_large_groups(item.recipe.scaling, part.box.extent[kColumnAxis])) {
      bytes += volume(group_counts(part.box.extent, item.recipe.scaling)) * sizeof(float);
    }
  }
  return aligned(bytes);
}

std::vector<OutputRegion> regions_of(std::span<const End> ends, std::span<const Sharding> items,
                                     std::optional<int> rank) {
  std::vector<OutputRegion> regions;
  regions.reserve(ends.size());
  for (std::size_t i = 0; i < ends.size(); ++i) {
    const auto& [data, scale, dtype, stride] = ends[i];
    const Sharding& item = items[i];
    const Index extent = rank ? item.box_of(*rank).extent : item.whole;
    if (volume(extent) == 0) continue;
    const DType held = dtype.value_or(item.dtype);
    regions.push_back(
        {mutable_bytes(data), static_cast<std::size_t>(storage_bytes(held, volume(extent)))});
    if (held == DType::e4m3fnuz || held == DType::e5m2fnuz) regions.back().nan = std::byte{0x80};
    if (scale == nullptr) continue;
    regions.push_back(
        {mutable_bytes(scale), static_cast<std::size_t>(scale_bytes(extent, item.recipe.scaling))});
  }
  return regions;
}

void write_empty_scales(const Output& output, Stream stream, Allocator& allocator) {
  const auto* scaled = std::get_if<ScaledTensor>(&output);
  if (scaled == nullptr || numel(scaled->shape) > 0) return;
  QuantizeItem cast;
  cast.input.shape = scaled->shape;
  cast.output = *scaled;
  cast.output.recipe.stochastic = false;
  quantize(cast, stream, &allocator);
}

}  // namespace fp8comm::detail
