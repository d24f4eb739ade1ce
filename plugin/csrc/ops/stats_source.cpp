#include "plugin/csrc/ops/stats_source.hpp"

#include <mutex>
#include <set>
#include <utility>

namespace fp8comm::plugin {
namespace {

struct Ledger {
  std::mutex mutex;
  std::set<const Account*> open;
  Stats closed;
};

Ledger& ledger() {
  // Never destroyed, since PyTorch's own statics can keep a backend until after ours have gone.
  static auto* const instance = new Ledger;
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

Account::Account(std::function<Stats()> read) : read_(std::move(read)) {
  const std::lock_guard lock(ledger().mutex);
  ledger().open.insert(this);
}

Account::~Account() {
  const std::lock_guard lock(ledger().mutex);
  ledger().closed += read_();
  ledger().open.erase(this);
}

Stats Account::totals() {
  const std::lock_guard lock(ledger().mutex);
  Stats total = ledger().closed;
  for (const Account* account : ledger().open) total += account->read_();
  return total;
}

}  // namespace fp8comm::plugin
