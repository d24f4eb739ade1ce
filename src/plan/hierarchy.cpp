#include "src/plan/hierarchy.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace fp8comm::detail {

Hierarchy::Hierarchy(std::span<const std::uint64_t> node_ids, bool by_node)
    : node_(node_ids.size()), places_(node_ids.size()) {
  std::map<std::uint64_t, int> numbers;
  for (const std::uint64_t id : node_ids) numbers.try_emplace(id, -1);
  const bool shares_nodes = numbers.size() < node_ids.size();
  if (by_node) first_level_ = shares_nodes ? Level::node : Level::network;
  for (int rank = 0; rank < std::ssize(node_ids); ++rank) {
    int& node = numbers[node_ids[by_node && shares_nodes ? rank : 0]];
    if (node < 0) {
      node = static_cast<int>(nodes_.size());
      nodes_.emplace_back();
    }
    node_[rank] = node;
    places_[rank] = static_cast<std::uint32_t>(nodes_[node].size());
    nodes_[node].push_back(rank);
  }
}

bool Hierarchy::has_equal_nodes() const {
  return std::ranges::all_of(nodes_,
                             [&](const auto& node) { return node.size() == nodes_[0].size(); });
}

std::vector<int> Hierarchy::by_aggregator(int rank) const {
  std::vector<int> owners(node_.size());
  std::iota(owners.begin(), owners.end(), 0);
  std::ranges::stable_sort(owners, {}, [&](int owner) { return aggregator(node_of(rank), owner); });
  return owners;
}

// Between unequal nodes a rank serves several places, so there all ranks are members of one link.
LinkRanks Hierarchy::link_of(int rank, Level level) const {
  const bool is_first = level == first_level_;
  const bool has_all = !is_first && !has_equal_nodes();
  LinkRanks link;
  for (int other = 0; other < std::ssize(node_); ++other) {
    const bool is_near = node_[other] == node_[rank];
    const bool serves =
        aggregator(node_of(other), rank) == other || aggregator(node_of(rank), other) == rank;
    const bool is_peer = other != rank && (is_first ? is_near : !is_near && serves);
    if (is_peer) link.peers.push_back(other);
    if (is_peer || other == rank || has_all) link.members.push_back(other);
  }
  return link;
}

}  // namespace fp8comm::detail
