#include "src/collectives/part.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "kernels/piece.hpp"

namespace fp8comm::detail {

Dealer::Dealer(std::span<const Sharding> items, int ranks, bool has_header, bool whole_groups)
    : items_(items),
      header_bytes_(has_header ? sizeof(Header) : 0),
      whole_groups_(whole_groups),
      open_(ranks) {}

std::size_t Dealer::code_bytes(const Part& part) const {
  return aligned(storage_bytes(items_[part.item].dtype, volume(part.box.extent)));
}

std::size_t Dealer::wire_bytes(const Part& part) const {
  const Sharding& item = items_[part.item];
  if (item.source == Source::bytes) return code_bytes(part);
  return code_bytes(part) + aligned(scale_bytes(part.box.extent, item.recipe.scaling));
}

void Dealer::place(Part part, std::size_t room) {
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

std::vector<Chunk> Dealer::take() {
  std::ranges::fill(open_, 0);
  return std::exchange(chunks_, {});
}

// Along the outermost axis. In a gather only a row that is tabled or already scaled can be too long
// for a slot, so there too no group is cut that a kernel has yet to measure.
std::optional<std::pair<Part, Part>> Dealer::split(const Part& part) const {
  const Sharding& item = items_[part.item];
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

std::vector<Chunk> plan_slices(std::span<const Sharding> items, int ranks, std::size_t room,
                               bool has_header) {
  Dealer dealer(items, ranks, has_header, true);
  for (int rank = 0; rank < ranks; ++rank) {
    for (std::size_t item = 0; item < items.size(); ++item) {
      const Box box = items[item].box_of(rank);
      if (volume(box.extent) > 0) dealer.place({item, rank, box}, std::max(room, kSmallestSlot));
    }
  }
  std::vector<Chunk> chunks = dealer.take();
  for (Chunk& chunk : chunks) {
    chunk.forwarded_bytes = chunk.bytes;
    for (Part& part : chunk.parts) {
      std::size_t& bytes = chunk.forwarded_bytes[part.rank];
      part.forwarded_offset = bytes - chunk.bytes[part.rank];
      if (has_header && items[part.item].source == Source::bytes)
        bytes += aligned(volume(part.box.extent) * sizeof(float)) - dealer.wire_bytes(part);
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

GatherLayout::GatherLayout(const Chunk& chunk, std::size_t chunk_bytes)
    : offsets(offsets_of(chunk.bytes)) {
  const std::size_t total = offsets.back();
  const std::size_t longest = std::ranges::max(chunk.bytes);
  even = longest * chunk.bytes.size() <= std::clamp(chunk_bytes, total, total + total / 8);
  for (std::size_t rank = 0; even && rank < offsets.size(); ++rank) offsets[rank] = rank * longest;
}

std::vector<std::byte*> GatherLayout::slots(std::byte* buffer) const {
  std::vector<std::byte*> starts(offsets.size() - 1);
  for (std::size_t rank = 0; rank < starts.size(); ++rank) starts[rank] = buffer + offsets[rank];
  return starts;
}

}  // namespace fp8comm::detail
