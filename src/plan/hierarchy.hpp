#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// The ranks of a group, by node. For each rank's slice or shard, one rank of every node is its
/// aggregator, through which alone it enters or leaves that node. On equal nodes that is the rank
/// in the owner's place.
///
/// Where that would save no traffic, all ranks count as one node, in which every owner is its own
/// aggregator.
class Hierarchy {
 public:
  explicit Hierarchy(std::span<const std::uint64_t> node_ids, bool by_node = true);

  /// Each node's ranks, in the order of their first.
  [[nodiscard]] const std::vector<std::vector<int>>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<int>& node_of(int rank) const { return nodes_[node_[rank]]; }
  /// Its number within its node.
  [[nodiscard]] std::uint32_t place_of(int rank) const { return places_[rank]; }

  [[nodiscard]] bool has_two_levels() const { return nodes_.size() > 1; }
  [[nodiscard]] bool has_equal_nodes() const;
  /// The link among the ranks of node_of(). It is the network if each has a machine of its own.
  [[nodiscard]] Level first_level() const { return first_level_; }

  [[nodiscard]] int aggregator(const std::vector<int>& node, int owner) const {
    return node[places_[owner] % node.size()];
  }

  /// All ranks, in the order of their aggregators on the node of `rank`.
  [[nodiscard]] std::vector<int> by_aggregator(int rank) const;

  [[nodiscard]] LinkRanks link_of(int rank, Level level) const;

 private:
  std::vector<std::vector<int>> nodes_;
  std::vector<int> node_;
  std::vector<std::uint32_t> places_;
  Level first_level_ = Level::group;
};

}  // namespace fp8comm::detail
