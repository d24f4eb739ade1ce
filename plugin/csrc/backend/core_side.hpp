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
struct Sent {
  static constexpr int kToAll = -1;

  std::int64_t bytes;
  int peer;
};

/// The core on one side of backend "fp8", and the counts of that side. The sides share no order of
/// calls, since one thread may save a checkpoint over Gloo while another trains over NCCL.
class CoreSide : public std::enable_shared_from_this<CoreSide> {
 public:
  /// Not collective. It reads the environment. `connect` makes a Gloo backend of the same ranks.
  CoreSide(BackendPtr side, std::vector<std::uint64_t> nodes, AbortFlag aborted,
           std::function<BackendPtr()> connect);

  /// Collective. On the CPU it blocks. On CUDA it is null, as NCCL's, for a call that is not
  /// asynchronous, and for one that is put off until coalescing ends.
  WorkPtr run(Request request);

  /// Collective, and blocks. It waits for no GPU, and takes no place in either side's order.
  std::vector<std::int64_t> poll(const std::vector<std::int64_t>& values);
  /// What poll() runs on. Null until then.
  [[nodiscard]] BackendPtr voters() const;

  /// One call that went to the side itself.
  void count(std::span<const Sent> messages);
  void count_fallbacks(std::span<const std::string_view> reasons);
  [[nodiscard]] Stats stats() const;

 private:
  WorkPtr launch(const Request& request);
  WorkPtr mark_nccl_stream(at::Device device);

  BackendPtr side_;
  std::function<BackendPtr()> connect_;

  std::mutex launch_mutex_;
  Communicator core_;
  std::optional<c10::Stream> stream_;

  mutable std::mutex mutex_;
  BackendPtr voters_;
  Stats passed_;
  Account account_{[this] { return stats(); }};
};

}  // namespace fp8comm::plugin
