#include "kernels/cuda/upload.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "src/runtime/gpu.hpp"

namespace fp8comm::detail::cuda {
namespace {

struct Stage {
  std::shared_ptr<std::byte> pinned;
  gpu::Event copied;
};

/// Pinned buffers by capacity, oldest first. They are kept, since freeing one waits for the GPU.
class Stages {
 public:
  std::shared_ptr<std::byte> take(std::size_t capacity) {
    {
      const std::scoped_lock lock(mutex_);
      std::deque<Stage>& queue = queues_[capacity];
      const auto idle = std::ranges::find_if(queue, gpu::is_done, &Stage::copied);
      if (idle != queue.end()) {
        std::shared_ptr<std::byte> pinned = std::move(idle->pinned);
        queue.erase(idle);
        return pinned;
      }
    }
    return gpu::make_pinned(capacity);
  }

  void put(std::size_t capacity, Stage stage) {
    const std::scoped_lock lock(mutex_);
    queues_[capacity].push_back(std::move(stage));
  }

 private:
  std::mutex mutex_;
  std::map<std::size_t, std::deque<Stage>> queues_;
};

}  // namespace

void upload(std::byte* to, std::span<const std::byte> bytes, Stream stream) {
  static Stages& stages = *new Stages;  // CUDA may be gone before static destructors run.
  const std::size_t capacity = std::bit_ceil(bytes.size());
  std::shared_ptr<std::byte> pinned = stages.take(capacity);
  std::memcpy(pinned.get(), bytes.data(), bytes.size());
  gpu::copy(to, pinned.get(), bytes.size(), stream);
  stages.put(capacity, {std::move(pinned), gpu::record(stream)});
}

}  // namespace fp8comm::detail::cuda
