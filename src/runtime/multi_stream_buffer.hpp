#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

/// Remembers the stream of a write, so that work on another stream can be ordered after it.
class LastWrite {
 public:
  void record(Stream stream);
  void await(Stream stream) const;

 private:
  Stream stream_;
  gpu::Event event_;
};

/// Memory that outlasts a call, and that several streams use. It is freed on its home stream, where
/// it was allocated, once all the others have passed their last use.
class MultiStreamBuffer {
 public:
  MultiStreamBuffer(std::shared_ptr<Allocator> allocator, std::size_t bytes, Stream home);
  MultiStreamBuffer(const MultiStreamBuffer&) = delete;
  MultiStreamBuffer& operator=(const MultiStreamBuffer&) = delete;
  ~MultiStreamBuffer();

  [[nodiscard]] std::byte* data() const { return memory_->data(); }
  [[nodiscard]] Stream home() const { return home_; }

  /// Records that the work queued on `stream` so far uses the memory. Safe from any thread.
  void note_use(Stream stream) const;

  /// Orders `stream`, whose device must be current, after the home stream and after every noted
  /// use.
  void await_uses(Stream stream) const;

  /// See Workspace::abandon().
  void abandon() { memory_->abandon(allocator_); }

 private:
  std::shared_ptr<Allocator> allocator_;
  Stream home_;
  std::unique_ptr<Workspace> memory_;
  mutable std::mutex mutex_;
  mutable std::vector<std::pair<Stream, gpu::Event>> uses_;
};

}  // namespace fp8comm::detail
