#include "src/runtime/device_check.hpp"

#include <fmt/format.h>

#include <atomic>

#include "src/runtime/gpu.hpp"

namespace fp8comm::detail {
namespace {

std::atomic<bool> checks_disabled = false;

}  // namespace

std::string describe_device(int device) {
  return device < 0 ? "the host" : fmt::format("CUDA device {}", device);
}

std::optional<std::string> DeviceCheck::query(std::uintptr_t address) {
  if (checks_disabled) return {};
  const Allocation found = gpu::allocation_at(address);
  if (found.device.value_or(stream_.device) == stream_.device) {
    last_ = found;
    return {};
  }
  // What a graph allocates exists only once it runs.
  const gpu::DeviceGuard guard(stream_);
  if (stream_.is_cuda() && found.device == -1 && gpu::is_capturing(stream_)) return {};
  return fmt::format("is on {}, but the stream is on {}",
                     describe_device(found.device.value_or(-1)), describe_device(stream_.device));
}

void DeviceCheck::disable() { checks_disabled = true; }

}  // namespace fp8comm::detail
