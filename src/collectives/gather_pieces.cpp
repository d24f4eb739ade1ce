#include "src/collectives/gather_pieces.hpp"

#include "kernels/kernels.hpp"

namespace fp8comm::detail {
namespace {

/// A part as it lies in a shard, or in the whole.
struct Place {
  const End& end;
  Index extent;
  Box box;
};

Place in_shard(const Gather& gather, const Part& part) {
  const Sharding& item = gather.shardings[part.item];
  Place place{gather.shards[part.item], item.box_of(part.rank).extent, part.box};
  place.box.origin[item.axis] -= item.bounds[part.rank];
  return place;
}

Piece cast(const Sharding& item, const Place& place) {
  return cast_piece(place.end.data, *place.end.dtype, place.extent, place.box, item.recipe);
}

void use_table(Piece& piece, const Part& part, std::uint32_t* table) {
  if (part.amax == kNoAmax) return;
  piece.amax = table + part.amax;
  piece.amax_strides = part.amax_strides;
}

/// Adds what moves a part between its place and the wire: a cast, or else copies.
void add_moves(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
               const Part& part, std::byte* buffer, bool with_scales) {
  const bool casts = item.source != Source::bytes && place.end.dtype;
  pieces.push_back(casts ? cast(item, place)
                         : copy_piece(place.end.data, item.width, place.extent, place.box));
  pieces.back().codes = buffer + part.codes;
  pieces.back().scales = buffer + part.scales;
  if (place.end.dtype || !with_scales) return;
  const Scaling scaling = item.recipe.scaling;
  pieces.push_back(copy_piece(
      place.end.scale, size_of(scale_dtype(scaling)), group_counts(place.extent, scaling),
      {group_at(place.box.origin, scaling), group_counts(place.box.extent, scaling)}));
  pieces.back().codes = buffer + part.scales;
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

std::vector<Piece> pieces_to_measure(const Gather& gather, const Round& round, int rank,
                                     std::uint32_t* table) {
  std::vector<Piece> pieces;
  for (const Part& part : round.measured) {
    if (part.rank != rank) continue;
    pieces.push_back(cast(gather.shardings[part.item], in_shard(gather, part)));
    use_table(pieces.back(), part, table);
  }
  return pieces;
}

std::vector<Piece> pieces_to_pack(const Gather& gather, const Chunk& chunk, int rank,
                                  std::uint32_t* table, std::byte* buffer) {
  std::vector<Piece> pieces;
  for (const Part& part : chunk.parts) {
    if (part.rank != rank) continue;
    add_moves(pieces, gather.shardings[part.item], in_shard(gather, part), part, buffer, true);
    use_table(pieces.back(), part, table);
  }
  return pieces;
}

std::vector<Piece> pieces_to_unpack(const Gather& gather, const Chunk& chunk, std::byte* buffer) {
  std::vector<Piece> pieces;
  pieces.reserve(chunk.parts.size());
  for (const Part& part : chunk.parts) {
    const Sharding& item = gather.shardings[part.item];
    const End& whole = gather.wholes[part.item];
    const std::size_t first = pieces.size();
    add_moves(pieces, item, {whole, item.whole, part.box}, part, buffer,
              !whole.dtype && starts_groups(part, item.recipe.scaling));
    for (std::size_t i = first; gather.header && i < pieces.size(); ++i) {
      pieces[i].header = reinterpret_cast<const Header*>(buffer + chunk.offsets[part.rank]);
      pieces[i].sender = part.rank;
    }
  }
  return pieces;
}

}  // namespace fp8comm::detail
