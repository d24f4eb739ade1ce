#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

/// Orders what follows a write on another stream.
class LastWrite {
 public:
  void record(Stream stream);
  void await(Stream stream) const;

 private:
  Stream stream_;
  gpu::Event event_;
};

/// Memory that outlasts a call, and that several streams use. It is freed on the stream that it
/// came from, after all of them.
class MultiStreamBuffer {
 public:
  MultiStreamBuffer(std::shared_ptr<Allocator> allocator, std::size_t bytes, Stream home);
  MultiStreamBuffer(const MultiStreamBuffer&) = delete;
  MultiStreamBuffer& operator=(const MultiStreamBuffer&) = delete;
  ~MultiStreamBuffer();

  [[nodiscard]] std::byte* data() const { return memory_->data(); }
  [[nodiscard]] Stream home() const { return home_; }

  /// What `stream` holds so far uses the memory. Safe from any thread.
  void note_use(Stream stream) const;

  /// Orders `stream`, whose device is current, after its home and the uses noted.
  void await_uses(Stream stream) const;

  /// See Workspace.
  void abandon() { memory_->abandon(allocator_); }

 private:
  std::shared_ptr<Allocator> allocator_;
  Stream home_;
  std::unique_ptr<Workspace> memory_;
  mutable std::mutex mutex_;
  mutable std::vector<std::pair<Stream, gpu::Event>> uses_;
};

}  // namespace fp8comm::detail
