#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace fp8comm::detail {

/// The ranks of a reduction, in teams. A team's delegate for a slice sums the team's contributions
/// to it, and passes the result to the slice's owner.
///
/// Teams are nodes where that saves traffic among them. Elsewhere all ranks are one team, in which
/// every owner is its own delegate.
class Levels {
 public:
  Levels(std::span<const std::uint64_t> nodes, bool by_node)
      : team_(nodes.size()), seat_(nodes.size()) {
    std::map<std::uint64_t, int> numbers;
    for (const std::uint64_t node : nodes) numbers.try_emplace(node, -1);
    by_node &= numbers.size() < nodes.size();
    for (int rank = 0; rank < std::ssize(nodes); ++rank) {
      int& team = numbers[nodes[by_node ? rank : 0]];
      if (team < 0) {
        team = static_cast<int>(teams_.size());
        teams_.emplace_back();
      }
      team_[rank] = team;
      seat_[rank] = teams_[team].size();
      teams_[team].push_back(rank);
    }
  }

  /// In the order of their first ranks.
  [[nodiscard]] const std::vector<std::vector<int>>& teams() const { return teams_; }
  [[nodiscard]] const std::vector<int>& team_of(int rank) const { return teams_[team_[rank]]; }

  [[nodiscard]] int delegate(const std::vector<int>& team, int owner) const {
    return team[seat_[owner] % team.size()];
  }

 private:
  std::vector<std::vector<int>> teams_;
  std::vector<int> team_;
  std::vector<std::size_t> seat_;
};

}  // namespace fp8comm::detail
