#pragma once

#include <memory>

#include "fp8comm/stream.hpp"

namespace fp8comm {

/// A handle on one collective. Later work on the call's own stream needs no wait. Dropping the
/// handle cancels nothing, and it may outlive its communicator.
class Work {
 public:
  /// A handle on nothing, which is complete.
  Work() = default;

  /// Never blocks. Throws CommunicationError if the communicator has failed.
  [[nodiscard]] bool is_completed() const;

  /// Blocks this thread until the outputs are written. Throws CommunicationError if the
  /// communicator has failed, and the outputs are then not to be used.
  void wait() const;

  /// Orders later work on `stream` after the collective. Only a host stream blocks this thread.
  /// Throws CommunicationError if the communicator is known to have failed.
  void wait(Stream stream) const;

 private:
  friend class Communicator;
  struct State;

  explicit Work(std::shared_ptr<const State> state);

  std::shared_ptr<const State> state_;
};

}  // namespace fp8comm
