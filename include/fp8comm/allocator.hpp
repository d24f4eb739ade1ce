#pragma once

#include <cstddef>

#include "fp8comm/stream.hpp"

namespace fp8comm {

/// A source of workspace on a stream's device, aligned to at least 16 bytes.
///
/// It is stream-ordered, as cudaMallocAsync and PyTorch's allocator are: deallocate() comes while
/// work that uses the memory is still queued, so only later work on that stream may reuse it
/// without waiting. After a failed transfer that may still write, deallocate() never comes and
/// the allocator is never destroyed. One that several threads' calls share must be safe for that.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// Throws if there is no memory. `bytes` is never zero.
  virtual void* allocate(std::size_t bytes, Stream stream) = 0;
  virtual void deallocate(void* data, std::size_t bytes, Stream stream) noexcept = 0;
};

}  // namespace fp8comm
