#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "fp8comm/fsdp.hpp"
#include "src/communicator/group.hpp"
#include "src/runtime/multi_stream_buffer.hpp"

namespace fp8comm {

struct fsdp::Scales::State {
  /// Sets a unit apart from all others, and from itself before a load.
  std::uint64_t owner = 0;
  /// The same on every rank. It enters the header, so that ranks cannot mix two snapshots.
  std::uint64_t version = 0;
  /// Null where there is no table. Units that were measured together share it.
  std::shared_ptr<const detail::MultiStreamBuffer> memory;
  std::byte* table = nullptr;
  Work measured;
};

namespace detail {

using Snapshot = std::shared_ptr<const fsdp::Scales::State>;

/// Owns a unit's refreshed scales until the unshard that they are for. Safe from any thread.
class ScaleStore {
 public:
  /// Counts an unshard for forward, and returns its refresh, if it has one.
  Snapshot take();

  void clear();

  /// Gives each store its snapshot. With `agree`, which is collective, all ranks choose the same
  /// unshard: the first that none of them has begun.
  static void publish(std::span<ScaleStore* const> stores, std::span<const Snapshot> snapshots,
                      Communicator::Impl* agree, Stream stream);

 private:
  std::mutex mutex_;
  std::uint64_t next_ = 0;
  std::map<std::uint64_t, Snapshot> refreshed_;  ///< By unshard. A rank that lags may hold several.
};

}  // namespace detail
}  // namespace fp8comm
