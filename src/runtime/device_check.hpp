#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail {

/// Some memory, and who can address it.
struct Allocation {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  /// As Stream's. Unset for pinned and managed memory, which all can.
  std::optional<int> device = -1;
};

namespace gpu {
/// It never starts CUDA. What CUDA does not know is the host's.
Allocation allocation_at(std::uintptr_t address);
}  // namespace gpu

/// Such as "CUDA device 1".
std::string describe_device(int device);

/// Asks whether pointers are on a stream's device: once for neighbours in one allocation.
class DeviceCheck {
 public:
  explicit DeviceCheck(Stream stream) : stream_(stream) {}

  /// If it is elsewhere, a sentence without its subject.
  [[nodiscard]] std::optional<std::string> mismatch(std::uintptr_t address);

  /// For a program whose tensors know their devices, and which has compared them itself.
  static void disable();

 private:
  Stream stream_;
  Allocation last_;
};

}  // namespace fp8comm::detail
