#pragma once

#include <c10/core/Device.h>

#include "fp8comm/work.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {

/// A handle on a collective, and on what the plugin queued behind it.
class Completion {
 public:
  Completion(Work work, c10::Device device);

  /// Extends it to all that is now queued on the device's current stream, which is the
  /// collective's.
  void extend();

  [[nodiscard]] bool is_completed() const;

  /// Orders the device's current stream after it.
  void wait() const;

 private:
  Work work_;
  c10::Device device_;
  /// Not PyTorch's event, which in 2.11 opens a context on device 0 from a thread with no device.
  bridge::Event extension_;
};

}  // namespace fp8comm::plugin
