#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "src/plan/message_layout.hpp"

namespace fp8comm::detail {

/// Chunks that share a table of largest magnitudes, which is filled before they are packed. It has
/// the scale groups that span ranks or are too large for one kernel to measure.
struct GatherBatch {
  std::vector<Part> measured;
  std::size_t table_bytes = 0;
  bool spans_ranks = false;  ///< The table needs a MAX reduction.
  std::vector<ChunkLayout> chunks;
};

/// Scale groups are those of each whole tensor. There are several batches only where one table
/// would be large beside a chunk.
std::vector<GatherBatch> lay_out_gather(std::span<const TensorSpec> items, int size,
                                        std::size_t chunk_bytes, bool has_header);

}  // namespace fp8comm::detail
