#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "src/collectives/gather_item.hpp"

// Where every byte of a gather goes, as plain data that all ranks work out alike.

namespace fp8comm::detail {

constexpr std::int64_t kNoAmax = -1;

/// A box of one rank's shard, in the whole's coordinates. Along each axis it starts on the boundary
/// of one of its sender's scale groups, or lies within one.
struct Part {
  std::size_t item = 0;
  int rank = 0;
  Box box;
  /// The entry of its first group in the round's table, where it cannot measure its groups alone.
  std::int64_t amax = kNoAmax;
  Index amax_strides{};
  // Offsets in the chunk.
  std::size_t codes = 0;
  std::size_t scales = 0;
};

/// One collective. Each rank's slot holds a header, if the call has one, then its parts.
struct Chunk {
  std::vector<Part> parts;
  std::vector<std::size_t> offsets;  ///< Of each rank's slot, and of the end.
  std::vector<std::size_t> ends;     ///< Where each slot's padding starts.
  bool even = false;
};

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

  [[nodiscard]] std::size_t workspace_bytes() const { return table_bytes + buffers * buffer_bytes; }
};

GatherPlan plan_gather(std::span<const Sharding> items, int size, std::size_t chunk_bytes,
                       bool has_header);

}  // namespace fp8comm::detail
