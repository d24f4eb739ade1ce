#pragma once

#include <cstddef>
#include <memory>

#include "fp8comm/allocator.hpp"

namespace fp8comm::detail {

/// The library's own pool, for the host and every device. Safe from any thread.
const std::shared_ptr<Allocator>& default_allocator();

/// Memory for the length of a call, on a stream whose device is current.
class Workspace {
 public:
  Workspace(Allocator& allocator, std::size_t bytes, Stream stream);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Never gives the memory back: a transfer that failed may still write to it.
  void abandon() { data_ = nullptr; }

 private:
  Allocator& allocator_;
  std::size_t bytes_;
  Stream stream_;
  std::byte* data_ = nullptr;
};

// Ordered on a host or CUDA stream.
void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream);
void zero_bytes(void* data, std::size_t bytes, Stream stream);

/// Blocks until a CUDA stream is idle. The host always is.
void finish(Stream stream);

}  // namespace fp8comm::detail
