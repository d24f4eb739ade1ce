#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "kernels/header.hpp"
#include "src/plan/call_spec.hpp"

// Where each rank's bytes lie in a message, which all ranks work out alike. A planner reads a
// layout once, and keeps only this rank's share of it.

namespace fp8comm::detail {

constexpr std::int64_t kNoAmax = -1;
/// Room for a header, and a scale with its padding.
constexpr std::size_t kSlotOverhead = 4 * kWireAlignment;
/// A slot holds at least one tile, however small the chunk.
constexpr std::size_t kSmallestSlot = kBlock * kBlock + kSlotOverhead;

/// A box of one rank's shard, in the whole's coordinates. Along each axis it starts on the boundary
/// of one of its sender's scale groups, or lies within one.
struct Part {
  std::size_t item = 0;
  int rank = 0;
  Box box;
  /// The entry of its first group in a gather's table, where it cannot measure its groups alone.
  std::int64_t amax = kNoAmax;
  Index amax_strides{};
  // Offsets in its rank's slot, which holds a header, if the call has one, and then parts.
  std::size_t codes = 0;
  std::size_t scales = 0;
  /// How much later it lies in a slot that one node forwards to another.
  std::size_t forwarded_offset = 0;
};

inline std::size_t aligned(std::size_t bytes) {
  return round_up<std::size_t>(bytes, kWireAlignment);
}

/// The slots that one transfer moves, one for each rank.
struct ChunkLayout {
  std::vector<Part> parts;         ///< In the order of their ranks.
  std::vector<std::size_t> bytes;  ///< By rank.
  /// The same between the nodes of a reduction, where parts that are not quantized are in f32. Only
  /// lay_out_slices() fills it.
  std::vector<std::size_t> forwarded_bytes;
};

/// Fills chunks with parts, and halves a part that exceeds its slot's room.
class ChunkPacker {
 public:
  /// With `whole_groups`, a part stays one run of memory and keeps its scale groups whole, even if
  /// it then exceeds the room; and an empty slot has no header.
  ChunkPacker(std::span<const TensorSpec> items, int ranks, bool has_header, bool whole_groups);

  [[nodiscard]] std::size_t header_bytes() const { return header_bytes_; }
  [[nodiscard]] std::size_t wire_bytes(const Part& part) const;

  /// Appends a part, which is not empty, to its rank's slots.
  void place(Part part, std::size_t room);

  /// What has been placed since the last time.
  std::vector<ChunkLayout> take();

 private:
  [[nodiscard]] std::size_t code_bytes(const Part& part) const;
  [[nodiscard]] std::optional<std::pair<Part, Part>> split(const Part& part) const;

  std::span<const TensorSpec> items_;
  std::size_t header_bytes_;
  bool whole_groups_;
  std::vector<ChunkLayout> chunks_;
  std::vector<std::size_t> open_;  ///< Each rank's chunk.
};

/// Each rank's shard of every item, quantized as a tensor of its own, with `room` bytes a slot.
std::vector<ChunkLayout> lay_out_slices(std::span<const TensorSpec> items, int ranks,
                                        std::size_t room, bool has_header);

/// Halves a box along `axis`, at a multiple of `step` from its corner.
std::pair<Box, Box> halve(const Box& box, int axis, std::int64_t step);

/// Slots end to end, and their end.
std::vector<std::size_t> offsets_of(std::span<const std::size_t> bytes);

/// Slots laid out for a gather. A little padding buys the transport's faster, even one.
struct GatherSlots {
  GatherSlots(const ChunkLayout& chunk, std::size_t chunk_bytes);

  bool even;
  std::vector<std::size_t> offsets;
};

}  // namespace fp8comm::detail
