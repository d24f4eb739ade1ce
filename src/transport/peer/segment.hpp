#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace fp8comm::detail::peer {

/// Host memory that the processes of one machine share, under a random key. It starts as zeros.
/// The threads of a process get one mapping.
class Segment {
 public:
  /// Until forget(), it has a name in /dev/shm.
  static std::shared_ptr<Segment> open(std::uint64_t key, std::size_t bytes, bool create);
  static void forget(std::uint64_t key) noexcept;

  Segment(std::uint64_t key, std::size_t bytes, bool create);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }

  /// Backs a part with memory, or throws OutOfMemory where a write would raise SIGBUS.
  void reserve(std::size_t offset, std::size_t bytes) const;

  /// Its address for the current CUDA device.
  std::byte* on_device();

 private:
  int file_;
  std::size_t bytes_;
  std::byte* data_ = nullptr;
  std::mutex mutex_;
  std::shared_ptr<void> pinned_;
};

}  // namespace fp8comm::detail::peer
