#include <algorithm>

#include "kernels/cuda/fill.hpp"
#include "kernels/cuda/upload.hpp"
#include "kernels/layout.hpp"
#include "src/runtime/cuda_check.hpp"

namespace fp8comm::detail::cuda {
namespace {

constexpr int kFillThreads = 256;
constexpr int kTurns = 4;
constexpr std::int64_t kChunk = sizeof(ulonglong2);
constexpr std::int64_t kTaskBytes = kFillThreads * kTurns * kChunk;
constexpr std::uintptr_t kCacheLine = 128;

/// Chunks are counted from the cache line that holds `data`, `lead` bytes before it, so that a warp
/// writes whole lines whatever the pointer.
__global__ void __launch_bounds__(kFillThreads)
    fill_chunks(std::byte* data, std::int64_t bytes, std::int64_t lead, std::uint64_t pattern) {
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const std::int64_t at =
        blockIdx.x * kTaskBytes + (turn * kFillThreads + threadIdx.x) * kChunk - lead;
    if (at >= 0 && at + kChunk <= bytes) {
      *reinterpret_cast<ulonglong2*>(data + at) = {pattern, pattern};
    } else if (at < bytes) {
#pragma unroll 1
      for (int i = 0; i < kChunk; ++i) {
        if (at + i >= 0 && at + i < bytes)
          data[at + i] = static_cast<std::byte>(pattern >> i % 8 * 8);
      }
    }
  }
}

struct Letter {
  static constexpr std::size_t kRoom = 4000;

  std::byte* to;
  std::size_t count;
  std::byte bytes[kRoom];
};

__global__ void deliver(const __grid_constant__ Letter letter) {
  const std::size_t at = blockIdx.x * kFillThreads + threadIdx.x;
  if (at < letter.count) letter.to[at] = letter.bytes[at];
}

}  // namespace

void write_by_arguments(std::byte* to, std::span<const std::byte> bytes, Stream stream) {
  for (std::size_t done = 0; done < bytes.size(); done += Letter::kRoom) {
    Letter letter{to + done, std::min(std::size_t{Letter::kRoom}, bytes.size() - done)};
    std::copy_n(bytes.data() + done, letter.count, letter.bytes);
    start_kernel(reinterpret_cast<const void*>(&deliver),
                 ceil_div<std::int64_t>(letter.count, kFillThreads), kFillThreads, &letter, stream);
  }
}

void fill(std::byte* data, std::size_t bytes, std::uint64_t pattern, Stream stream) {
  auto count = static_cast<std::int64_t>(bytes);
  auto lead = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(data) % kCacheLine);
  const auto tasks = static_cast<unsigned>((lead + count + kTaskBytes - 1) / kTaskBytes);
  void* arguments[] = {static_cast<void*>(&data), &count, &lead, &pattern};
  gpu::check(cudaLaunchKernel(reinterpret_cast<const void*>(&fill_chunks), dim3(tasks),
                              dim3(kFillThreads), arguments, 0, gpu::native(stream)),
             "cudaLaunchKernel");
}

}  // namespace fp8comm::detail::cuda
