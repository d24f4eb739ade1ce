#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace fp8comm::detail::peer {

/// Host memory that the processes of one machine share. It starts as zeros, and the threads of a
/// process get one mapping. It has no name in any folder, so it goes with its last user, however
/// that ends.
class Segment {
 public:
  /// How other processes find it, for as long as its creator keeps it.
  struct Handle {
    std::uint64_t key = 0;  ///< Random.
    int process = 0;
    int file = -1;
  };

  static std::shared_ptr<Segment> create(std::uint64_t key, std::size_t bytes);
  static std::shared_ptr<Segment> open(const Handle& handle, std::size_t bytes);

  /// Takes over the descriptor `file`.
  Segment(std::uint64_t key, int file, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] Handle handle() const;
  [[nodiscard]] std::byte* data() const { return data_; }

  /// Backs a part with memory, or throws OutOfMemory where a write would raise SIGBUS.
  void reserve(std::size_t offset, std::size_t bytes) const;

  /// Its address for the current CUDA device.
  std::byte* on_device();

 private:
  std::uint64_t key_;
  int file_;
  std::size_t bytes_;
  std::byte* data_ = nullptr;
  std::mutex mutex_;
  std::shared_ptr<void> pinned_;
};

}  // namespace fp8comm::detail::peer
