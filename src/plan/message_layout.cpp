#include "src/plan/message_layout.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "kernels/piece.hpp"

namespace fp8comm::detail {

ChunkPacker::ChunkPacker(std::span<const TensorSpec> items, int ranks, bool has_header,
                         bool whole_groups)
    : items_(items),
      header_bytes_(has_header ? sizeof(Header) : 0),
      whole_groups_(whole_groups),
      open_(ranks) {}

std::size_t ChunkPacker::code_bytes(const Part& part) const {
  return aligned(storage_bytes(items_[part.item].dtype, part.box.extent));
}

std::size_t ChunkPacker::wire_bytes(const Part& part) const {
  const TensorSpec& item = items_[part.item];
  if (item.source == Source::bytes) return code_bytes(part);
  return code_bytes(part) + aligned(scale_bytes(part.box.extent, item.recipe.scaling));
}

void ChunkPacker::place(Part part, std::size_t room) {
  const std::size_t bytes = wire_bytes(part);
  if (const auto halves = header_bytes_ + bytes > room ? split(part) : std::nullopt) {
    place(halves->first, room);
    place(halves->second, room);
    return;
  }
  std::size_t& chunk = open_[part.rank];
  const std::size_t used = chunk < chunks_.size() ? chunks_[chunk].bytes[part.rank] : 0;
  if (used > header_bytes_ && used + bytes > room) ++chunk;
  if (chunk == chunks_.size()) {
    chunks_.emplace_back().bytes.assign(open_.size(), whole_groups_ ? 0 : header_bytes_);
  }
  std::size_t& end = chunks_[chunk].bytes[part.rank];
  part.codes = std::max(end, header_bytes_);
  part.scales = part.codes + code_bytes(part);
  end = part.codes + bytes;
  chunks_[chunk].parts.push_back(part);
}

std::vector<ChunkLayout> ChunkPacker::take() {
  std::ranges::fill(open_, 0);
  return std::exchange(chunks_, {});
}

// Along the outermost axis. In a gather, a row can be too long for a slot only if its amax comes
// from the table or it is already scaled. So no group is cut that a kernel has yet to measure.
std::optional<std::pair<Part, Part>> ChunkPacker::split(const Part& part) const {
  const TensorSpec& item = items_[part.item];
  const Scaling scaling = item.source == Source::bytes ? Scaling::block : item.recipe.scaling;
  const Index steps = {1, 1, has_tile_groups(scaling) ? group_extent(scaling)[kRowAxis] : 1,
                       kBlock};
  int axis = 0;
  while (axis <= kColumnAxis && part.box.extent[axis] <= steps[axis]) ++axis;
  if (axis > kColumnAxis) return {};
  const std::int64_t group = group_extent(scaling)[axis];
  if (whole_groups_ &&
      (group == kUnbounded || (axis == kColumnAxis && row_count(part.box.extent) > 1)))
    return {};

  std::pair halves{part, part};
  std::tie(halves.first.box, halves.second.box) = halve(part.box, axis, steps[axis]);
  if (part.amax != kNoAmax) {
    halves.second.amax += halves.first.box.extent[axis] / group * part.amax_strides[axis];
  }
  return halves;
}

std::vector<ChunkLayout> lay_out_slices(std::span<const TensorSpec> items, int ranks,
                                        std::size_t room, bool has_header) {
  ChunkPacker packer(items, ranks, has_header, true);
  for (int rank = 0; rank < ranks; ++rank) {
    for (std::size_t item = 0; item < items.size(); ++item) {
      const Box box = items[item].box_of(rank);
      if (volume(box.extent) > 0) packer.place({item, rank, box}, std::max(room, kSmallestSlot));
    }
  }
  std::vector<ChunkLayout> chunks = packer.take();
  for (ChunkLayout& chunk : chunks) {
    chunk.forwarded_bytes = chunk.bytes;
    for (Part& part : chunk.parts) {
      std::size_t& bytes = chunk.forwarded_bytes[part.rank];
      part.forwarded_offset = bytes - chunk.bytes[part.rank];
      if (has_header && items[part.item].source == Source::bytes)
        bytes += aligned(volume(part.box.extent) * sizeof(float)) - packer.wire_bytes(part);
    }
  }
  return chunks;
}

std::pair<Box, Box> halve(const Box& box, int axis, std::int64_t step) {
  std::pair halves{box, box};
  const std::int64_t first = ceil_div(box.extent[axis], step) / 2 * step;
  halves.first.extent[axis] = first;
  halves.second.origin[axis] += first;
  halves.second.extent[axis] -= first;
  return halves;
}

std::vector<std::size_t> offsets_of(std::span<const std::size_t> bytes) {
  std::vector<std::size_t> offsets(bytes.size() + 1);
  std::partial_sum(bytes.begin(), bytes.end(), offsets.begin() + 1);
  return offsets;
}

GatherSlots::GatherSlots(const ChunkLayout& chunk, std::size_t chunk_bytes)
    : offsets(offsets_of(chunk.bytes)) {
  const std::size_t total = offsets.back();
  const std::size_t longest = std::ranges::max(chunk.bytes);
  even = longest * chunk.bytes.size() <= std::clamp(chunk_bytes, total, total + total / 8);
  for (std::size_t rank = 0; even && rank < offsets.size(); ++rank) offsets[rank] = rank * longest;
}

}  // namespace fp8comm::detail
