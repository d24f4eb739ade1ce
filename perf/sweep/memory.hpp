#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "fp8comm/stream.hpp"

namespace fp8comm::perf {

/// Owns bytes of the host or of a GPU.
class Buffer {
 public:
  using Free = void (*)(void*);

  Buffer() = default;
  Buffer(void* data, std::size_t size, Free free) : owner_(data, free), size_(size) {}

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(owner_.get()); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<std::byte> span() const { return {data(), size_}; }

 private:
  std::unique_ptr<void, Free> owner_{nullptr, nullptr};
  std::size_t size_ = 0;
};

/// Where a rank's tensors live, and the one stream that orders all work on them.
class Memory {
 public:
  virtual ~Memory() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  /// Such as the GPU's model.
  [[nodiscard]] virtual std::string name() const = 0;
  /// Equal for the ranks that share a GPU. Empty for the host.
  [[nodiscard]] virtual std::string gpu_id() const = 0;
  [[nodiscard]] virtual std::size_t free_bytes() const = 0;

  // These throw if there is no memory. `bytes` is never zero.
  [[nodiscard]] virtual Buffer allocate(std::size_t bytes) const = 0;
  /// Host memory that copy() reaches at full speed.
  [[nodiscard]] virtual Buffer allocate_staging(std::size_t bytes) const = 0;

  // These are queued on the stream. Either side of a copy may be host memory.
  virtual void copy(std::byte* target, std::span<const std::byte> source) const = 0;
  virtual void fill(std::span<std::byte> target, std::byte value) const = 0;

  virtual void synchronize() const = 0;
};

const Memory& host_memory();

/// Makes `device` the current one. Only in a build with CUDA.
std::unique_ptr<Memory> make_cuda_memory(int device);

/// Such as "13.0". Only in a build with CUDA.
std::string cuda_version();

/// Such as "1.5 GiB".
std::string format_bytes(double bytes);

}  // namespace fp8comm::perf
