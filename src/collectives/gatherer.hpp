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

/// One rank's launches before and after the transfer. `table` holds the round's magnitudes.
struct GatherSteps {
  std::span<const Sharding> items;
  int rank = 0;
  bool has_header = true;
  bool all_send = true;
  /// Decoding starts at this rank's own parts, so that all do not read one peer's memory at once.
  bool staggered = false;

  /// Adds the work of run_amax().
  void add_measuring(std::vector<Piece>& pieces, const Round& round, std::span<const End> shards,
                     std::byte* table) const;
  void pack(const Chunk& chunk, std::span<std::byte> slot, std::span<const End> shards,
            std::byte* table, const RngStream& rng, Frame frame, Stream stream) const;
  /// `slots` are every rank's. A scaled whole whose scale is null gets only its codes.
  void unpack(const Chunk& chunk, std::span<std::byte* const> slots, std::span<const End> wholes,
              const Frame& frame, Stream stream) const;
};

/// Runs a plan: over peer memory if it can, where the workspace is only the table.
class Gatherer {
 public:
  Gatherer(Communicator::Impl& communicator, std::string_view operation, Stream stream,
           const Gather& gather, GatherPlan plan);

  [[nodiscard]] std::size_t workspace_bytes() const {
    return link_ != nullptr ? plan_.table_bytes : plan_.workspace_bytes();
  }

  void run(Call call, std::byte* workspace) const;

 private:
  Communicator::Impl& communicator_;
  const Gather& gather_;
  GatherPlan plan_;
  peer::Link* link_;
};

}  // namespace fp8comm::detail
