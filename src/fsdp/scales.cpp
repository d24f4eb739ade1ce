#include "src/fsdp/scales.hpp"

#include <algorithm>
#include <vector>

namespace fp8comm::detail {

Snapshot ScaleStore::take() {
  const std::scoped_lock lock(mutex_);
  auto entry = refreshed_.extract(next_++);
  return entry ? std::move(entry.mapped()) : nullptr;
}

void ScaleStore::clear() {
  const std::scoped_lock lock(mutex_);
  refreshed_.clear();
}

void ScaleStore::publish(std::span<ScaleStore* const> stores, std::span<const Snapshot> snapshots,
                         Communicator::Impl* agree, Stream stream) {
  // No unshard begins while the ranks compare. One that has begun holds no lock, so it delays none.
  std::vector<std::unique_lock<std::mutex>> locks;
  std::vector<std::uint64_t> next;
  for (ScaleStore* store : stores) {
    locks.emplace_back(store->mutex_);
    next.push_back(store->next_);
  }
  if (agree != nullptr && !next.empty()) {
    std::vector<std::uint64_t> all(next.size() * agree->transport().size());
    agree->run("refresh_scales", stream, [&](const Call& call) {
      share(agree->transport(), call, std::as_bytes(std::span(next)),
            std::as_writable_bytes(std::span(all)));
    });
    for (std::size_t i = 0; i < all.size(); ++i)
      next[i % next.size()] = std::max(next[i % next.size()], all[i]);
  }
  for (std::size_t i = 0; i < stores.size(); ++i) stores[i]->refreshed_[next[i]] = snapshots[i];
}

}  // namespace fp8comm::detail
