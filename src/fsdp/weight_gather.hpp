#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/fsdp/scales.hpp"
#include "src/fsdp/weight_layout.hpp"

namespace fp8comm::detail {

/// Every rank's part of a unit, on its way or arrived, and not yet decoded.
struct Message {
  Message(std::shared_ptr<Allocator> allocator, std::size_t bytes, Stream stream)
      : buffer(std::move(allocator), bytes, stream) {}

  MultiStreamBuffer buffer;
  Snapshot scales;
  Work arrived;
  // What the rest of its plan needs. The plan is its WeightGather's.
  const Plan* plan = nullptr;
  Bindings bindings;
};

/// A unit's unshard, planned once, in two steps that may run on different streams. Callers check
/// the pointers, of which there is one for each parameter.
class WeightGather {
 public:
  struct Shards {
    WeightGather* gather;
    std::span<const TensorPointers> shards;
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
  [[nodiscard]] std::unique_ptr<Message> start(std::span<const TensorPointers> shards,
                                               Snapshot scales, Stream stream,
                                               std::span<const TensorPointers> wholes = {});

  /// Decodes. A whole with keep_fp8 may lack its scales.
  static void finish(const Message& message, std::span<const TensorPointers> wholes, Stream stream);

  /// Throws InvalidArgument unless `scales` are this unit's, and younger than outdate_scales().
  void require_own(const Snapshot& scales) const;
  void outdate_scales();

  [[nodiscard]] const std::string& unit() const { return unit_; }
  [[nodiscard]] const TensorSpec& sharding(std::size_t parameter) const {
    return deferred_.spec.items[parameter];
  }
  [[nodiscard]] bool has_peers() const { return !entries_.shared.empty(); }

  // With `tensor` scaling, the table of a snapshot has an f32 for every parameter.
  [[nodiscard]] std::size_t table_bytes() const { return table_.table_bytes; }
  [[nodiscard]] std::int64_t entry_of(std::size_t parameter) const {
    return entries_.of_parameter.at(parameter);
  }

 private:
  static PreparedCall prepare_measuring(std::span<const Shards> units);

  Communicator::Impl& communicator_;
  std::string unit_;
  AmaxEntries entries_;
  GatherBatch table_;  ///< Without its chunk, and with only this rank's parts.
  /// It leaves every rank's codes in a Message, for finish() to decode.
  PreparedCall deferred_;
  /// The same on a transport, but over peer memory it decodes at once. Unset if none is asked for.
  std::optional<PreparedCall> immediate_;
  std::uint64_t names_hash_ = 0;
  std::uint64_t serial_number_;  ///< Unlike `identity_`, it lasts as long as the unit.
  std::atomic<std::uint64_t> identity_;
};

}  // namespace fp8comm::detail
