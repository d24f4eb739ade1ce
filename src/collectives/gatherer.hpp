#pragma once

#include <optional>
#include <vector>

#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/gather_plan.hpp"
#include "src/collectives/moves.hpp"

namespace fp8comm::detail {

/// The items of an all-gather or a broadcast, checked.
struct Gather {
  std::vector<Sharding> shardings;
  std::vector<End> shards;
  std::vector<End> wholes;
  std::optional<Header> header;
  /// In a broadcast: it alone has shards, and it receives nothing.
  std::optional<int> root;
};

/// A chunk in memory.
struct Slots {
  const Chunk& chunk;
  const GatherLayout& layout;
  std::byte* buffer;

  [[nodiscard]] std::byte* of(int rank) const { return buffer + layout.offsets[rank]; }
};

/// One rank's launches before and after the transfer. `table` holds the round's magnitudes.
struct GatherSteps {
  std::span<const Sharding> items;
  int rank = 0;
  bool has_header = true;
  bool all_send = true;

  /// Adds the work of run_amax().
  void add_measuring(std::vector<Piece>& pieces, const Round& round, std::span<const End> shards,
                     std::byte* table) const;
  void pack(const Slots& slots, std::span<const End> shards, std::byte* table, const Drawer& drawer,
            Frame frame, Stream stream) const;
  /// A scaled whole whose scale is null gets only its codes.
  void unpack(const Slots& slots, std::span<const End> wholes, const Frame& frame,
              Stream stream) const;
};

void run_gather(Communicator::Impl& communicator, Call call, const Gather& gather,
                const GatherPlan& plan, std::byte* workspace);

}  // namespace fp8comm::detail
