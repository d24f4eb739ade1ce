#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>

#include "fp8comm/stream.hpp"
#include "kernels/cuda/grids.hpp"
#include "src/runtime/workspace.hpp"

// How a kernel and its lists reach the GPU.

namespace fp8comm::detail::cuda {

/// Fills a Table in a kernel's argument. A list that does not fit is copied to device memory, which
/// this owns, so it must live until the launch is queued. It does not wait for the stream, and
/// `items` may be dropped at once.
class Upload {
 public:
  template <class T, std::size_t kInline>
  Upload(Table<T, kInline>& table, std::span<const std::type_identity_t<T>> items, Stream stream)
      : memory_(*default_allocator(), items.size() > kInline ? items.size_bytes() : 0, stream) {
    table.count = items.size();
    table.uploaded = reinterpret_cast<const T*>(memory_.data());
    if (table.uploaded == nullptr) {
      std::copy(items.begin(), items.end(), table.items.begin());
    } else {
      send(std::as_bytes(items), stream);
    }
  }

 private:
  void send(std::span<const std::byte> bytes, Stream stream);

  Workspace memory_;
};

void start_kernel(const void* kernel, std::int64_t blocks, int threads, void* argument,
                  Stream stream);

}  // namespace fp8comm::detail::cuda
