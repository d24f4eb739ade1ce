#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "fp8comm/stream.hpp"

// All that the library asks of the CUDA runtime, without its headers. In a build without CUDA each
// function throws Unsupported. Functions that take a stream need its device to be current.
// What they return may be dropped on any thread, and an event may be queried on any.

namespace fp8comm::detail::gpu {

[[noreturn]] inline void throw_no_cuda() {
  throw Unsupported("this build of fp8comm has no CUDA; rebuild it with nvcc on the PATH");
}

/// For the library's own threads, which keep to one device.
void set_device(int device);

/// Makes a stream's device current for a scope. Does nothing for the host.
///
/// CUDA takes a thread that has chosen no device to be on device 0, and opens a context there, of
/// some 500 MiB, at nearly any call. So such a thread has no device again when the scope ends.
class DeviceGuard {
 public:
  explicit DeviceGuard(Stream stream);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();  // NOLINT(performance-trivially-destructible)

 private:
  /// The CUcontext to go back to, which may be null.
  std::optional<void*> previous_;
};

/// Names a scope for profilers, in NVTX's domain "fp8comm". Without CUDA it does nothing.
class ProfilerRange {
 public:
  explicit ProfilerRange(std::string_view literal);
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();  // NOLINT(performance-trivially-destructible)
};

/// A cudaEvent_t.
using Event = std::shared_ptr<void>;

Event record(Stream stream);
bool is_done(const Event& event);
void order_after(Stream stream, const Event& event);
void synchronize(Stream stream);

/// A new cudaStream_t on the current device. It has the highest priority, and does not synchronize
/// with the default stream.
std::shared_ptr<void> make_stream();

/// Unset unless the stream is capturing. No two captures of a process have the same.
std::optional<std::uint64_t> capture_id(Stream stream);
inline bool is_capturing(Stream stream) { return capture_id(stream).has_value(); }

/// Within its scope, this thread's queries and allocations break no graph capture, whichever thread
/// is capturing. A device must be current.
class RelaxedCaptureGuard {
 public:
  RelaxedCaptureGuard() noexcept;
  RelaxedCaptureGuard(const RelaxedCaptureGuard&) = delete;
  RelaxedCaptureGuard& operator=(const RelaxedCaptureGuard&) = delete;
  ~RelaxedCaptureGuard();  // NOLINT(performance-trivially-destructible)

 private:
  int previous_ = 0;
};

/// Copies between any two of device, pinned and pageable memory.
void copy(void* to, const void* from, std::size_t bytes, Stream stream);
/// Unlike copy(), it reaches another device's pool without peer access.
void copy_from_peer(void* to, const void* from, int device, std::size_t bytes, Stream stream);
void set(void* data, int value, std::size_t bytes, Stream stream);

/// Allocates from a stream-ordered pool that keeps what is freed.
void* allocate(std::size_t bytes, Stream stream);
void deallocate(void* data, Stream stream) noexcept;

/// Host memory that every device can address.
std::shared_ptr<std::byte> make_pinned(std::size_t bytes);

}  // namespace fp8comm::detail::gpu
