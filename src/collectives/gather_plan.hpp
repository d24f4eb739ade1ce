#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "src/collectives/part.hpp"

namespace fp8comm::detail {

/// Chunks that share a table of magnitudes, which is filled first.
struct Round {
  std::vector<Part> measured;
  std::size_t table_bytes = 0;
  bool spans_ranks = false;  ///< The table needs a MAX reduction.
  std::vector<Chunk> chunks;
};

/// The workspace is the table, then the buffers, which chunks use by turns.
struct GatherPlan {
  std::vector<Round> rounds;
  std::size_t table_bytes = 0;
  std::size_t buffer_bytes = 0;
  std::size_t buffers = 0;
  std::size_t slot_bytes = 0;  ///< The most of any rank in any chunk.

  [[nodiscard]] std::size_t workspace_bytes() const { return table_bytes + buffers * buffer_bytes; }
};

/// Scale groups are those of each whole tensor.
GatherPlan plan_gather(std::span<const Sharding> items, int size, std::size_t chunk_bytes,
                       bool has_header);

}  // namespace fp8comm::detail
