#pragma once

#include <cstddef>
#include <functional>
#include <new>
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
  /// `make(i)` is called for each entry in turn, and its result is built where it is sent from.
  template <class T, std::size_t kInline>
  Upload(Table<T, kInline>& table, std::size_t count, Stream stream, auto make)
      : memory_(*default_allocator(), count > kInline ? count * sizeof(T) : 0, stream) {
    table.count = count;
    table.uploaded = reinterpret_cast<const T*>(memory_.data());
    const auto write = [&](void* to) {
      for (std::size_t i = 0; i < count; ++i) new (static_cast<T*>(to) + i) T(make(i));
    };
    table.uploaded == nullptr ? write(table.items.data()) : send(count * sizeof(T), write, stream);
  }

  template <class T, std::size_t kInline>
  Upload(Table<T, kInline>& table, std::span<const std::type_identity_t<T>> items, Stream stream)
      : Upload(table, items.size(), stream, [&](std::size_t i) { return items[i]; }) {}

 private:
  void send(std::size_t bytes, const std::function<void(void*)>& write, Stream stream);

  Workspace memory_;
};

void start_kernel(const void* kernel, std::int64_t blocks, int threads, void* argument,
                  Stream stream, std::size_t shared_bytes = 0);

}  // namespace fp8comm::detail::cuda
