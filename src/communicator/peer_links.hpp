#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "fp8comm/communicator.hpp"
#include "src/plan/hierarchy.hpp"
#include "src/transport/peer/connect.hpp"

namespace fp8comm::detail {

/// A communicator's links to the memory of its node's ranks: one for the host and one for a GPU,
/// each from its first use.
class PeerLinks {
 public:
  /// The options are resolved.
  PeerLinks(Transport& transport, const Options& options, const Hierarchy& hierarchy);

  [[nodiscard]] bool is_wanted() const { return wanted_; }

  /// Null until connect() has been called for that kind of device.
  [[nodiscard]] const peer::Connection* find(Stream stream) const;

  /// Collective, and blocks. Rank 0 says on stderr if there is an obstacle.
  const peer::Connection& connect(Stream stream);

  /// Throws a link's failure. Safe from any thread.
  void check() const;

  /// Before a wait of the host, which would add a timeout of its own to that of a failed round.
  void finish_and_check(Stream stream) const;

  /// Tells the other ranks that this one will make no more calls. Once, from any thread.
  void withdraw(const std::exception& error) const;

  void drain() const noexcept;

 private:
  template <class Visit>
  void each_link(Visit visit) const;

  Transport& transport_;
  const Hierarchy& hierarchy_;
  bool wanted_;
  std::size_t capacity_;
  std::chrono::milliseconds timeout_;
  mutable std::mutex mutex_;
  std::array<std::optional<peer::Connection>, 2> connections_;
};

}  // namespace fp8comm::detail
