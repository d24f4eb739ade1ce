#include "plugin/csrc/ops/stats_source.hpp"

#include <mutex>
#include <set>
#include <utility>

namespace fp8comm::plugin {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<const StatsSource*> open;
  Stats closed;
};

Registry& registry() {
  // Never destroyed, since PyTorch's own statics can keep a backend until after ours have gone.
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Stats& operator+=(Stats& total, const Stats& part) {
  total.collectives += part.collectives;
  total.original_bytes += part.original_bytes;
  total.wire_bytes += part.wire_bytes;
  total.internode_bytes += part.internode_bytes;
  total.peer_collectives += part.peer_collectives;
  for (const auto& [reason, count] : part.fallbacks) total.fallbacks[reason] += count;
  return total;
}

StatsSource::StatsSource(std::function<Stats()> read) : read_(std::move(read)) {
  const std::lock_guard lock(registry().mutex);
  registry().open.insert(this);
}

StatsSource::~StatsSource() {
  const std::lock_guard lock(registry().mutex);
  registry().closed += read_();
  registry().open.erase(this);
}

Stats StatsSource::totals() {
  const std::lock_guard lock(registry().mutex);
  Stats total = registry().closed;
  for (const StatsSource* source : registry().open) total += source->read_();
  return total;
}

}  // namespace fp8comm::plugin
