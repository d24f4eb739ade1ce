#pragma once

#include <span>
#include <vector>

#include "src/plan/call_spec.hpp"
#include "src/plan/hierarchy.hpp"
#include "src/plan/plan.hpp"

namespace fp8comm::detail {

/// What a plan depends on besides its call.
struct Topology {
  int rank = 0;
  std::span<const std::uint64_t> nodes;  ///< By rank.
  std::size_t chunk_bytes = 0;
  std::size_t peer_capacity = 0;  ///< Of one buffer of peer memory. Zero if there is none.
  bool deterministic = false;     ///< See Options.
  bool has_links = false;         ///< Without them the group's transport serves every level.

  [[nodiscard]] int ranks() const { return static_cast<int>(nodes.size()); }
};

/// How the messages of a call travel.
struct Path {
  Link link = Link::none;   ///< With levels, that of the node.
  bool has_levels = false;  ///< The node's link and the network work on different chunks at once.
};

/// The chunks in flight on a path with levels: three keep the kernels and both levels busy.
constexpr std::size_t kLevelsDepth = 3;
/// An all-reduce crosses each level twice.
constexpr std::size_t kAllReduceDepth = 4;

/// Appends to a plan. Steps go to the open stage of the open chunk, and a transfer ends that stage.
class PlanBuilder {
 public:
  explicit PlanBuilder(const Topology& topology)
      : topology_(topology), hierarchy_(topology.nodes) {}

  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Hierarchy& hierarchy() const { return hierarchy_; }

  /// Whether there is a link for each of two levels. Only messages with a header take them, since
  /// nothing else would show that one was lost before it was passed on.
  [[nodiscard]] bool has_levels() const {
    return topology_.has_links && hierarchy_.has_two_levels();
  }
  /// The size of a chunk on a path with levels: several of them, unless they would be small.
  [[nodiscard]] std::size_t pipelined_chunk_bytes(std::span<const TensorSpec> items,
                                                  std::size_t depth = kLevelsDepth) const;

  /// Peer memory if it can hold `bytes`, the most that any rank will write at once. Nothing there
  /// compares the sizes of messages, so one without a header keeps to the transport.
  Path choose_path(std::size_t bytes, bool has_header = true, bool has_levels = false);

  /// Its chunks will take `path`, which decides how many of them can be in flight.
  void begin_phase(Path path = {}, std::size_t levels_depth = kLevelsDepth);
  void begin_chunk(std::size_t number);

  /// Makes a buffer of the workspace at least so large, and returns its start.
  Address reserve(Buffer buffer, std::size_t bytes);

  void add(Step step);
  void add(Transfer transfer, Level level = Level::group);
  /// Of integers among all ranks, in place. Magnitudes keep their order as such, and a NaN wins.
  void add_maximum(Address int32s, std::size_t bytes);
  /// With nothing to do unless peer memory has been read since the last time.
  void release_peers(std::vector<PlannedRegion> outputs);
  /// Adds to Plan::finish.
  void add_last(Step step);

  void set_agreed_chunks(std::size_t count) { plan_.agreed_chunks = count; }
  void set_kept_bytes(std::size_t bytes) { plan_.kept_bytes = bytes; }

  /// `options_hash` stands for the options on which the ranks must agree.
  [[nodiscard]] Plan finish(const CallSpec& spec, std::uint64_t options_hash) &&;

 private:
  Stage& open_stage();

  Topology topology_;
  Hierarchy hierarchy_;
  Plan plan_;
  bool reads_peers_ = false;
};

}  // namespace fp8comm::detail
