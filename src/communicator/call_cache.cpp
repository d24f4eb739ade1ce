#include "src/communicator/call_cache.hpp"

#include <algorithm>

namespace fp8comm::detail {
namespace {

// A plan holds a few words for each rank, so the budget grows with the group.
constexpr std::size_t kBudget = std::size_t{8} << 20;
constexpr std::size_t kBudgetPerRank = std::size_t{8} << 10;
/// No entry counts for less, which keeps them few enough to search for the oldest.
constexpr std::size_t kLeastEntryBytes = std::size_t{32} << 10;

}  // namespace

CallCache::CallCache(int ranks) : budget_(kBudget + ranks * kBudgetPerRank) {}

std::size_t CallCache::Entry::bytes() const {
  std::size_t total = spec_bytes;
  for (const std::optional<Plan>& plan : call.plans) total += plan ? plan->host_bytes : 0;
  return std::max(total, kLeastEntryBytes);
}

PreparedCall& CallCache::find(const CallKey& key, const std::function<PreparedCall()>& prepare) {
  std::string bytes = key.bytes();
  auto found = entries_.find(bytes);
  if (found == entries_.end()) {
    Entry entry{prepare(), bytes.size()};
    for (const auto* list : {&entry.call.spec.items, &entry.call.spec.received}) {
      for (const TensorSpec& item : *list)
        entry.spec_bytes += sizeof item + item.bounds.size() * sizeof(std::int64_t);
    }
    shrink_to_budget();
    found = entries_.emplace(std::move(bytes), std::move(entry)).first;
  }
  found->second.last_use = ++uses_;
  return found->second.call;
}

void CallCache::shrink_to_budget() {
  std::size_t bytes = 0;
  for (const auto& [key, entry] : entries_) bytes += entry.bytes();
  while (bytes > budget_) {
    const auto oldest = std::ranges::min_element(
        entries_, {}, [](const auto& entry) { return entry.second.last_use; });
    bytes -= oldest->second.bytes();
    entries_.erase(oldest);
  }
}

}  // namespace fp8comm::detail
