#pragma once

#include <array>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "fp8comm/work.hpp"
#include "kernels/header.hpp"
#include "src/runtime/gpu.hpp"
#include "src/transport/call.hpp"

namespace fp8comm {
namespace detail {

/// Whether a communicator has failed, and why. Its handles share it. Safe from any thread.
class Health {
 public:
  struct Hooks {
    /// Throws a failure that the transports met after its call had returned.
    std::function<void()> probe;
    /// Takes the first failure.
    std::function<void(const std::exception&)> announce;
  };

  /// `relayed` are all ranks, in the order of the labels of a relayed gather: see Hop::Sender.
  Health(int rank, std::vector<int> relayed, Hooks hooks)
      : hooks_(std::move(hooks)), rank_(rank), relayed_(std::move(relayed)) {}

  /// Throws the first failure: of a call, of the transport, or of a message's header.
  void check();

  /// From a catch block: records the error as a CommunicationError, and throws the first failure.
  [[noreturn]] void fail(const Call& call);

  /// Where the kernels of `call` report a foreign header. The stream's device must be current.
  HeaderFault* fault_for(const Call& call);

  /// Takes the last word of transports that are about to be destroyed.
  void detach() noexcept;

 private:
  void poll();
  void record(const std::exception_ptr& failure);

  std::mutex mutex_;
  std::optional<Hooks> hooks_;
  int rank_;
  std::vector<int> relayed_;
  std::exception_ptr failure_;
  HeaderFault host_fault_;
  HeaderFault* device_fault_ = nullptr;
  /// By sequence number. A GPU's queue holds fewer calls than this.
  std::array<std::string_view, 1024> operations_;
};

}  // namespace detail

struct Work::State {
  std::shared_ptr<detail::Health> health;
  detail::gpu::Event done;  ///< Null on the host.
  bool captured = false;
};

}  // namespace fp8comm
