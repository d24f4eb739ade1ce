#include "src/runtime/workspace.hpp"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

/// On the host it keeps its largest freed block, since faulting fresh pages in takes longer than
/// the cast that fills them.
class Pool final : public Allocator {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() override { std::free(spare_); }

  void* allocate(std::size_t bytes, Stream stream) override {
    if (stream.is_cuda()) return gpu::allocate(bytes, stream);
    {
      const std::scoped_lock lock(mutex_);
      if (spare_ != nullptr && spare_->capacity >= bytes) return std::exchange(spare_, nullptr) + 1;
    }
    const std::size_t blocks = 2 + bytes / sizeof(Block);
    auto* block = static_cast<Block*>(std::aligned_alloc(sizeof(Block), blocks * sizeof(Block)));
    if (block == nullptr) {
      throw OutOfMemory(fmt::format("allocating {} bytes of host workspace failed", bytes));
    }
    block->capacity = bytes;
    return block + 1;
  }

  void deallocate(void* data, std::size_t /*bytes*/, Stream stream) noexcept override {
    if (stream.is_cuda()) return gpu::deallocate(data, stream);
    Block* block = static_cast<Block*>(data) - 1;
    const std::scoped_lock lock(mutex_);
    if (spare_ == nullptr || spare_->capacity < block->capacity) std::swap(spare_, block);
    std::free(block);
  }

 private:
  /// Stands in front of each host allocation.
  struct alignas(64) Block {
    std::size_t capacity;
  };

  std::mutex mutex_;
  Block* spare_ = nullptr;
};

}  // namespace

const std::shared_ptr<Allocator>& default_allocator() {
  static const std::shared_ptr<Allocator> pool = std::make_shared<Pool>();
  return pool;
}

Workspace::Workspace(Allocator& allocator, std::size_t bytes, Stream stream)
    : allocator_(allocator), bytes_(bytes), stream_(stream) {
  if (bytes == 0) return;
  void* data = allocator.allocate(bytes, stream);
  if (data == nullptr) {
    throw OutOfMemory(fmt::format("the allocator gave null for {} bytes of workspace", bytes));
  }
  if (reinterpret_cast<std::uintptr_t>(data) % 16 != 0) {
    const std::string message =
        fmt::format("the allocator gave {}; workspace needs an alignment of 16 bytes", data);
    allocator.deallocate(data, bytes, stream);
    throw InvalidArgument(message);
  }
  data_ = static_cast<std::byte*>(data);
}

Workspace::~Workspace() {
  if (data_ != nullptr) allocator_.deallocate(data_, bytes_, stream_);
}

void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0 || to == from) return;
  if (stream.is_cuda()) return gpu::copy(to, from, bytes, stream);
  std::memcpy(to, from, bytes);
}

void zero_bytes(void* data, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (stream.is_cuda()) return gpu::zero(data, bytes, stream);
  std::memset(data, 0, bytes);
}

void finish(Stream stream) {
  if (stream.is_cuda()) gpu::synchronize(stream);
}

}  // namespace fp8comm::detail
