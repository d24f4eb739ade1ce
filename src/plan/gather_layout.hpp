#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/piece.hpp"
#include "src/plan/message_layout.hpp"

namespace fp8comm::detail {

/// From this many bytes a rank on, the size of a chunk has no bearing on what the table holds.
constexpr std::size_t kAmpleSlot = 2 * (kLongestRow + kSlotOverhead);

/// Chunks that share a table of largest magnitudes, which is filled before they are packed. It has
/// the scale groups that span ranks or are too large for one kernel to measure.
struct GatherBatch {
  std::vector<Part> measured;
  std::size_t table_bytes = 0;
  bool spans_ranks = false;  ///< The table needs a MAX reduction.
  std::vector<ChunkLayout> chunks;
};

/// Scale groups are those of each whole tensor. There are several batches only where one table
/// would be large beside a chunk, and never with `has_one_batch`.
std::vector<GatherBatch> lay_out_gather(std::span<const TensorSpec> items, int size,
                                        std::size_t chunk_bytes, bool has_header,
                                        bool has_one_batch = false);

/// The most that a rank writes to peer memory for any of these chunks: its own slot or, in a
/// reduction or a relay, up to all of them.
std::size_t most_at_once(std::span<const ChunkLayout> chunks, bool writes_all);

}  // namespace fp8comm::detail
