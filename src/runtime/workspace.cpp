#include "src/runtime/workspace.hpp"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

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

void Workspace::abandon(std::shared_ptr<Allocator> owner) {
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<Allocator>>;
  const std::scoped_lock lock(mutex);
  if (std::exchange(data_, nullptr) != nullptr) kept.push_back(std::move(owner));
}

void copy_bytes(void* to, const void* from, std::size_t bytes, Stream stream) {
  if (bytes == 0 || to == from) return;
  if (stream.is_cuda()) return gpu::copy(to, from, bytes, stream);
  std::memcpy(to, from, bytes);
}

void set_bytes(void* data, int value, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  if (stream.is_cuda()) return gpu::set(data, value, bytes, stream);
  std::memset(data, value, bytes);
}

void copy_between_devices(void* to, Stream stream, const void* from, Stream source,
                          std::size_t bytes) {
  if (source.device == stream.device || !source.is_cuda())
    return copy_bytes(to, from, bytes, stream);
  if (stream.is_cuda()) return gpu::copy_from_peer(to, from, source.device, bytes, stream);
  const Stream reader = Stream::cuda(source.device);
  const gpu::DeviceGuard guard(reader);
  copy_bytes(to, from, bytes, reader);
  synchronize(reader);
}

void synchronize(Stream stream) {
  if (stream.is_cuda()) gpu::synchronize(stream);
}

}  // namespace fp8comm::detail
