#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/collectives/gatherer.hpp"
#include "src/fsdp/layout.hpp"
#include "src/fsdp/scales.hpp"
#include "src/fsdp/weight_plan.hpp"

namespace fp8comm::detail {

/// Every rank's part of a unit, on its way or arrived, and not yet decoded.
struct Message {
  Message(std::shared_ptr<Allocator> allocator, std::size_t bytes, Stream stream)
      : buffer(std::move(allocator), bytes, stream) {}

  MultiStreamBuffer buffer;
  Snapshot scales;
  Frame frame;
  Work arrived;
  bool decoded = false;  ///< Then it has no buffer.
};

/// A unit's unshard, planned once, in two steps that may run on different streams. It is one
/// message whatever the chunk size, since all of it waits between the steps. Callers check the
/// pointers, of which there is one for each parameter.
class WeightGather {
 public:
  struct Shards {
    const WeightGather* gather;
    std::span<const End> shards;
  };

  WeightGather(Communicator::Impl& communicator, std::string unit,
               std::span<const Parameter> parameters, const WeightRecipes& recipes);

  /// Collective, on any communicator over the same ranks: one snapshot for each unit.
  static std::vector<Snapshot> measure(std::span<const Shards> units,
                                       Communicator::Impl& communicator, Stream stream);

  /// Collective. Casts and gathers; first it measures, unless it is given `scales`.
  ///
  /// A caller that finishes at once, on `stream`, gives its `wholes`: over peer memory they are
  /// then decoded straight from the other ranks. Without them the codes are copied, which overlaps
  /// compute.
  [[nodiscard]] std::unique_ptr<Message> start(std::span<const End> shards, Snapshot scales,
                                               Stream stream,
                                               std::span<const End> wholes = {}) const;

  /// Decodes. A whole with keep_fp8 has no dtype, and may lack its scale.
  void finish(const Message& message, std::span<const End> wholes, Stream stream) const;

  /// Throws InvalidArgument unless `scales` are this unit's, and younger than outdate_scales().
  void require_own(const Snapshot& scales) const;
  void outdate_scales();

  [[nodiscard]] const std::string& unit() const { return unit_; }
  [[nodiscard]] const Sharding& sharding(std::size_t parameter) const {
    return plan_.items[parameter];
  }
  [[nodiscard]] bool has_peers() const { return !plan_.peers.empty(); }

  // With `tensor` scaling, the table of a snapshot has an f32 for every parameter.
  [[nodiscard]] std::size_t table_bytes() const { return plan_.round.table_bytes; }
  [[nodiscard]] std::int64_t entry_of(std::size_t parameter) const {
    return plan_.entries.at(parameter);
  }

 private:
  void sign(Signature& signature) const;
  [[nodiscard]] GatherSteps steps() const {
    return {plan_.items, communicator_.transport().rank()};
  }
  void read_peers(const Call& call, peer::Link& link, const Message& message,
                  std::span<const End> wholes) const;

  Communicator::Impl& communicator_;
  std::string unit_;
  WeightPlan plan_;
  std::vector<Shape> shapes_;
  Header header_;
  Tally tally_;
  std::atomic<std::uint64_t> identity_;
};

}  // namespace fp8comm::detail
