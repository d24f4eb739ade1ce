#include "src/plan/pieces.hpp"

namespace fp8comm::detail {
namespace {

/// Of the parts that share a scale group, the one at its corner delivers the scale.
bool starts_groups(const Part& part, Scaling scaling) {
  const Index group = group_extent(scaling);
  for (int axis = 0; axis <= kColumnAxis; ++axis) {
    if (part.box.origin[axis] % group[axis] != 0) return false;
  }
  return true;
}

/// Makes `next` one more repeat of `series`, if it is. Both lie at one offset in their messages.
bool extend(PlannedPiece& series, const PlannedPiece& next) {
  Piece& piece = series.piece;
  const std::int64_t count = piece.senders;
  const bool checks_sender = piece.sender != next.piece.sender;
  if (next.amax || series.amax || !next.strided.is_in_buffer_of(series.strided) ||
      !next.codes.is_in_buffer_of(series.codes) || next.piece.extent != piece.extent ||
      next.piece.strides != piece.strides || next.piece.header_tag != piece.header_tag ||
      next.item != series.item || (checks_sender && next.piece.sender != piece.sender + count))
    return false;
  const auto strided = static_cast<std::int64_t>(next.strided.offset - series.strided.offset);
  const auto message = static_cast<std::int64_t>(next.codes.offset - series.codes.offset);
  const std::uint64_t rng_offsets = next.piece.rng_offset - piece.rng_offset;
  if (count == 1) {
    piece.strided_step = strided;
    piece.message_step = message;
    series.rng_step = rng_offsets;
  }
  if (strided != count * piece.strided_step || message != count * piece.message_step ||
      rng_offsets != count * series.rng_step)
    return false;
  ++piece.senders;
  return true;
}

}  // namespace

Place in_whole(const Operand& whole, const TensorSpec& item, const Part& part) {
  if (whole.slice_stride == 0) return {whole, item.whole, part.box};
  return in_shard({whole.data + part.rank * whole.slice_stride, whole.dtype}, item, part);
}

Place in_shard(const Operand& shard, const TensorSpec& item, const Part& part) {
  Place place{shard, item.box_of(part.rank).extent, part.box};
  place.box.origin[item.axis] -= item.bounds[part.rank];
  return place;
}

Address address_of(const Place& place) {
  return place.tensor.data +
         dot(place.box.origin, dense_strides(place.extent)) * size_of(*place.tensor.dtype);
}

PlannedPiece copy_at(Address data, DType dtype, const Index& whole, const Box& box) {
  return {copy_piece(nullptr, dtype, whole, {{}, box.extent}),
          data + dot(box.origin, dense_strides(whole)) * size_of(dtype)};
}

PlannedPiece piece_at(const TensorSpec& item, const Place& place) {
  const auto& [tensor, extent, box] = place;
  const bool quantizes = item.source != Source::bytes;
  if (!tensor.dtype || (!quantizes && tensor.dtype == item.dtype))
    return copy_at(tensor.data, item.dtype, extent, box);
  const Box at_start{{}, box.extent};
  PlannedPiece planned{quantizes
                           ? cast_piece(nullptr, *tensor.dtype, extent, at_start, item.recipe)
                           : unscaled_piece(nullptr, *tensor.dtype, item.dtype, extent, at_start),
                       address_of(place)};
  planned.piece.rng_offset = dot(box.origin, dense_strides(extent));
  planned.seed = item.recipe.seed;
  return planned;
}

std::vector<PlannedRegion> output_regions(std::span<const TensorSpec> items,
                                          std::optional<int> rank) {
  std::vector<PlannedRegion> regions;
  for (const TensorSpec& item : items) {
    const Index extent = rank ? item.box_of(*rank).extent : item.whole;
    if (volume(extent) == 0) continue;
    const DType held = item.output.dtype.value_or(item.dtype);
    regions.push_back({item.output.data, static_cast<std::size_t>(storage_bytes(held, extent))});
    if (held == DType::e4m3fnuz || held == DType::e5m2fnuz) regions.back().nan = std::byte{0x80};
    if (item.output.dtype) continue;
    regions.push_back({scales_of(item.output.data),
                       static_cast<std::size_t>(scale_bytes(extent, item.recipe.scaling))});
  }
  return regions;
}

PlannedPiece PieceList::piece_of(const Part& part, const Place& place, Address slot) const {
  PlannedPiece planned = piece_at(items_[part.item], place);
  planned.item = static_cast<std::uint32_t>(part.item);
  if (slot) {
    planned.codes = slot + part.codes;
    planned.scales = slot + part.scales;
  }
  if (amax_table_ && part.amax != kNoAmax) {
    planned.amax = amax_table_ + part.amax * sizeof(float);
    planned.piece.amax_strides = part.amax_strides;
  }
  return planned;
}

PlannedPiece PieceList::scale_piece_of(const Part& part, const Place& place, Address slot) const {
  const Scaling scaling = items_[part.item].recipe.scaling;
  PlannedPiece planned = copy_at(
      scales_of(place.tensor.data), scale_dtype(scaling), group_counts(place.extent, scaling),
      {group_at(place.box.origin, scaling), group_counts(place.box.extent, scaling)});
  planned.codes = planned.scales = slot + part.scales;
  return planned;
}

void PieceList::measure(const Part& part, const Place& place) {
  pieces_.push_back(piece_of(part, place, {}));
}

void PieceList::pack(const Part& part, const Place& place, Address slot, std::uint32_t tag) {
  PlannedPiece planned = piece_of(part, place, slot);
  planned.piece.header_tag = tag;
  if (has_header_ && part.codes == sizeof(Header)) planned.header = slot;
  add(planned, part.codes);
  if (!place.tensor.dtype) add(scale_piece_of(part, place, slot), part.scales);
}

void PieceList::unpack(const Part& part, const Place& place, Address slot, int sender,
                       std::uint32_t tag) {
  const auto add_checked = [&](PlannedPiece planned, std::size_t offset) {
    planned.piece.header_tag = tag;
    planned.piece.sender = sender;
    if (has_header_) planned.header = slot;
    add(planned, offset);
  };
  const TensorSpec& item = items_[part.item];
  PlannedPiece planned = piece_of(part, place, slot);
  planned.piece.overflows = item.overflows;
  add_checked(planned, part.codes);
  if (!place.tensor.dtype && starts_groups(part, item.recipe.scaling))
    add_checked(scale_piece_of(part, place, slot), part.scales);
}

void PieceList::check_header(int sender, Address slot) {
  constexpr Index kNothing = {1, 1, 1, 0};
  PlannedPiece planned = copy_at(slot, DType::u8, kNothing, {{}, kNothing});
  planned.codes = planned.scales = slot + sizeof(Header);
  planned.header = slot;
  planned.piece.sender = sender;
  add(planned, 0);
}

void PieceList::add(PlannedPiece piece, std::size_t offset_in_slot) {
  const auto [latest, is_first] = latest_.try_emplace(offset_in_slot, pieces_.size());
  if (!is_first && extend(pieces_[latest->second], piece)) return;
  latest->second = pieces_.size();
  pieces_.push_back(piece);
}

}  // namespace fp8comm::detail
