#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace fp8comm::detail {

/// The ranks of a reduction, by node. For each slice, one rank of a node is its aggregator: it sums
/// the node's contributions, and forwards the result to the slice's owner.
///
/// Where that would save no traffic, all ranks count as one node, in which every owner aggregates
/// its own slice.
class Hierarchy {
 public:
  Hierarchy(std::span<const std::uint64_t> node_ids, bool by_node)
      : node_(node_ids.size()), local_rank_(node_ids.size()) {
    std::map<std::uint64_t, int> numbers;
    for (const std::uint64_t id : node_ids) numbers.try_emplace(id, -1);
    by_node &= numbers.size() < node_ids.size();
    for (int rank = 0; rank < std::ssize(node_ids); ++rank) {
      int& node = numbers[node_ids[by_node ? rank : 0]];
      if (node < 0) {
        node = static_cast<int>(nodes_.size());
        nodes_.emplace_back();
      }
      node_[rank] = node;
      local_rank_[rank] = nodes_[node].size();
      nodes_[node].push_back(rank);
    }
  }

  /// Each node's ranks, in the order of their first.
  [[nodiscard]] const std::vector<std::vector<int>>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<int>& node_of(int rank) const { return nodes_[node_[rank]]; }

  [[nodiscard]] int aggregator(const std::vector<int>& node, int owner) const {
    return node[local_rank_[owner] % node.size()];
  }

 private:
  std::vector<std::vector<int>> nodes_;
  std::vector<int> node_;
  std::vector<std::size_t> local_rank_;
};

}  // namespace fp8comm::detail
