#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "fp8comm/communicator.hpp"
#include "src/collectives/health.hpp"
#include "src/runtime/workspace.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm {

/// What every collective shares: the transport, the counters, and the life of a call.
class Communicator::Impl {
 public:
  Impl(std::unique_ptr<detail::Transport> transport, Options options);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  [[nodiscard]] detail::Transport& transport() const { return *transport_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] detail::Health& health() const { return *health_; }
  [[nodiscard]] Stats stats() const;

  /// Runs `body(call, workspace)` with the stream's device current. All that can be refused is
  /// refused first; an error in `body` fails the communicator.
  template <class Body>
  Work run(std::string_view operation, Stream stream, std::size_t workspace_bytes, Body body) {
    const detail::Call call{operation, sequence_ + 1, stream};
    health_->check();
    transport_->accept(call);
    const detail::gpu::DeviceGuard guard(stream);
    refuse_capture(call);
    detail::Workspace workspace(*options_.allocator, workspace_bytes, stream);
    ++sequence_;
    try {
      body(call, workspace.data());
      return conclude(call);
    } catch (...) {
      workspace.abandon();
      health_->fail(call);
    }
  }

  /// Counts one operation of the transport, in which this rank sent `bytes`.
  void count_transfer(std::size_t bytes);
  void count_original(std::size_t bytes);

 private:
  static void refuse_capture(const detail::Call& call);
  [[nodiscard]] Work conclude(const detail::Call& call) const;

  std::unique_ptr<detail::Transport> transport_;
  Options options_;
  std::shared_ptr<detail::Health> health_;
  bool spans_nodes_;
  std::uint64_t sequence_ = 0;
  mutable std::mutex stats_mutex_;
  Stats stats_;
};

}  // namespace fp8comm
