#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "plugin/csrc/backend/request.hpp"
#include "plugin/csrc/ops/stats_source.hpp"
#include "plugin/csrc/transport/group_transport.hpp"
#include "plugin/csrc/transport/joint_work.hpp"

namespace fp8comm::plugin {

/// Bytes that a rank sends as they are.
struct SentBytes {
  static constexpr int kToAll = -1;

  std::int64_t bytes;
  int peer;
};

/// The core communicator of one side of backend "fp8", which is its Gloo or its NCCL, and the
/// counters of that side. fp8comm's own functions, FSDP and DDP use it too.
///
/// The two sides cannot share one, since their calls have no common order: one thread may save a
/// checkpoint over Gloo while another trains over NCCL.
class SideCommunicator : public std::enable_shared_from_this<SideCommunicator> {
 public:
  /// Not collective. It reads the environment. `connect` makes a Gloo backend of the same ranks.
  SideCommunicator(BackendPtr side, StorePtr store, std::vector<std::uint64_t> nodes,
                   AbortFlag aborted, std::function<BackendPtr()> connect);

  /// For calls from outside the backend. Their transfers go through `group`, as long as it lasts.
  void attach(std::weak_ptr<const GroupPtr> group);
  [[nodiscard]] Communicator& core() { return core_; }

  /// Collective. On the CPU it blocks. On CUDA it is null, as NCCL's, for a call that is not
  /// asynchronous, and for one that is put off until coalescing ends.
  WorkPtr run(Request request);

  /// Collective, and blocks: the largest of each value. It waits for no GPU, and runs on a Gloo
  /// connection of its own, so that it takes no place in either side's order of calls.
  std::vector<std::int64_t> max_among_ranks(const std::vector<std::int64_t>& values);
  /// What max_among_ranks() runs on. Null until then.
  [[nodiscard]] BackendPtr host_channel() const;

  /// Counts one call that passed through to the side.
  void count(std::span<const SentBytes> messages);
  void count_fallbacks(std::span<const std::string_view> reasons);
  [[nodiscard]] Stats stats() const;

 private:
  [[nodiscard]] GroupPtr current_group() const;
  WorkPtr launch(const Request& request);
  WorkPtr mark_nccl_stream(at::Device device);

  BackendPtr side_;
  std::function<BackendPtr()> connect_;

  std::mutex launch_mutex_;
  std::weak_ptr<const GroupPtr> group_;
  bool is_launching_ = false;
  Communicator core_;
  std::optional<c10::Stream> stream_;

  mutable std::mutex mutex_;
  BackendPtr host_channel_;
  Stats passed_through_;
  StatsSource stats_source_{[this] { return stats(); }};
};

}  // namespace fp8comm::plugin
