#pragma once

#include <cstddef>
#include <memory>

#include "fp8comm/allocator.hpp"

namespace fp8comm::detail {

/// The library's own pool, for the host and every device. Safe from any thread.
const std::shared_ptr<Allocator>& default_allocator();

/// Memory for the length of a call. The stream's device must be current.
class Workspace {
 public:
  Workspace(Allocator& allocator, std::size_t bytes, Stream stream);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Leaks the memory, and keeps its allocator `owner` alive for good, since a transfer that failed
  /// may still write to it.
  void abandon(std::shared_ptr<Allocator> owner);

 private:
  Allocator& allocator_;
  std::size_t bytes_;
  Stream stream_;
  std::byte* data_ = nullptr;
};

// These are ordered on a host or CUDA stream.
void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream);
void set_bytes(void* data, int value, std::size_t bytes, Stream stream);
inline void zero_bytes(void* data, std::size_t bytes, Stream stream) {
  set_bytes(data, 0, bytes, stream);
}

/// Copies from memory on the device of `source`. It is ordered on `stream` if that is a CUDA
/// stream, and otherwise blocks.
void copy_between_devices(void* to, Stream stream, const void* from, Stream source,
                          std::size_t bytes);

/// Blocks until a CUDA stream is idle. The host always is.
void synchronize(Stream stream);

}  // namespace fp8comm::detail
