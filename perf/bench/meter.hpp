#pragma once

#include <algorithm>
#include <mutex>

#include "src/runtime/workspace.hpp"

namespace fp8comm::bench {

/// The library's pool, and the most that has been held of it.
class Meter final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Stream stream) override {
    const std::scoped_lock lock(mutex_);
    peak_ = std::max(peak_, held_ += bytes);
    return detail::default_allocator()->allocate(bytes, stream);
  }

  void deallocate(void* data, std::size_t bytes, Stream stream) noexcept override {
    const std::scoped_lock lock(mutex_);
    held_ -= bytes;
    detail::default_allocator()->deallocate(data, bytes, stream);
  }

  [[nodiscard]] std::size_t peak() const { return peak_; }

 private:
  std::mutex mutex_;
  std::size_t held_ = 0;
  std::size_t peak_ = 0;
};

}  // namespace fp8comm::bench
