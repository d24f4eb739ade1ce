#include "src/runtime/cuda/upload.hpp"

#include <algorithm>
#include <bit>
#include <climits>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "src/runtime/cuda/check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail::cuda {
namespace {

struct StagingBuffer {
  std::shared_ptr<std::byte> pinned;
  gpu::Event copied;
};

/// Pinned buffers by capacity, oldest first. They are kept, since freeing one waits for the GPU.
class StagingPool {
 public:
  std::shared_ptr<std::byte> take(std::size_t capacity) {
    {
      const std::scoped_lock lock(mutex_);
      std::deque<StagingBuffer>& queue = queues_[capacity];
      const auto oldest = queue.begin() + std::min<std::ptrdiff_t>(std::ssize(queue), 8);
      const auto idle =
          std::ranges::find_if(queue.begin(), oldest, gpu::is_done, &StagingBuffer::copied);
      if (idle != oldest) {
        std::shared_ptr<std::byte> pinned = std::move(idle->pinned);
        queue.erase(idle);
        return pinned;
      }
    }
    return gpu::make_pinned(capacity);
  }

  void put(std::size_t capacity, StagingBuffer buffer) {
    const std::scoped_lock lock(mutex_);
    queues_[capacity].push_back(std::move(buffer));
  }

 private:
  std::mutex mutex_;
  std::map<std::size_t, std::deque<StagingBuffer>> queues_;
};

/// Copies host bytes to the device within the arguments of launches.
void write_by_arguments(std::byte* to, std::span<const std::byte> bytes, Stream stream) {
  WriteGrid grid{};
  for (std::size_t done = 0; done < bytes.size(); done += grid.count) {
    grid.to = to + done;
    grid.count = std::min(grid.bytes.size(), bytes.size() - done);
    std::copy_n(bytes.data() + done, grid.count, grid.bytes.data());
    start_kernel(write_kernel(), ceil_div<int>(static_cast<int>(grid.count), kFillThreads),
                 kFillThreads, &grid, stream);
  }
}

}  // namespace

void Upload::send(std::size_t bytes, const std::function<void(void*)>& write, Stream stream) {
  // A graph would read a staging buffer again at each replay, but it keeps its kernels' arguments.
  if (gpu::is_capturing(stream)) {
    std::vector<std::byte> list(bytes);
    write(list.data());
    return write_by_arguments(memory_.data(), list, stream);
  }
  static StagingPool& pool = *new StagingPool;  // CUDA may be gone before static destructors run.
  const std::size_t capacity = std::bit_ceil(bytes);
  std::shared_ptr<std::byte> pinned = pool.take(capacity);
  write(pinned.get());
  gpu::copy(memory_.data(), pinned.get(), bytes, stream);
  pool.put(capacity, {std::move(pinned), gpu::record(stream)});
}

void start_kernel(const void* kernel, std::int64_t blocks, int threads, void* argument,
                  Stream stream, std::size_t shared_bytes) {
  FP8COMM_REQUIRE(blocks <= INT_MAX, "the call needs {} thread blocks; a launch takes {}", blocks,
                  INT_MAX);
  gpu::check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads), &argument,
                              shared_bytes, gpu::native(stream)),
             "cudaLaunchKernel");
}

}  // namespace fp8comm::detail::cuda
