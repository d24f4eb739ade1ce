#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail {

/// A range of memory, and the device that can address it.
struct Allocation {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  /// Numbered as in Stream. Unset for pinned and managed memory, which every device can address.
  std::optional<int> device = -1;
};

namespace gpu {
/// Never initializes CUDA. An address that CUDA does not know counts as the host's.
Allocation allocation_at(std::uintptr_t address);
}  // namespace gpu

/// Such as "CUDA device 1".
std::string describe_device(int device);

/// Checks that pointers are on a stream's device. Consecutive ones in the same allocation cost one
/// query of the driver.
class DeviceCheck {
 public:
  explicit DeviceCheck(Stream stream) : stream_(stream) {}

  /// Nothing if the address is on that device, and otherwise the end of an error message, such as
  /// "is on the host, but the stream is on CUDA device 0".
  [[nodiscard]] std::optional<std::string> mismatch(std::uintptr_t address) {
    return address >= last_.begin && address < last_.end ? std::nullopt : query(address);
  }

  /// Turns the check off for this process. It is for a framework that has compared the devices of
  /// its tensors itself.
  static void disable();

 private:
  std::optional<std::string> query(std::uintptr_t address);

  Stream stream_;
  Allocation last_;
};

}  // namespace fp8comm::detail
