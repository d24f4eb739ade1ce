#include "kernels/cuda/grids.hpp"

namespace fp8comm::detail::cuda {
namespace {

constexpr std::int64_t kPacket = sizeof(ulonglong2);
constexpr int kTurns = kFillTaskBytes / kPacket / kFillThreads;

/// Packets are counted from the cache line that holds `data`, `lead` bytes before it, so that a
/// warp writes whole lines whatever the pointer.
__global__ void __launch_bounds__(kFillThreads) fill(const FillGrid grid) {
  const auto [data, bytes, lead, pattern] = grid;
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const std::int64_t at =
        blockIdx.x * kFillTaskBytes + (turn * kFillThreads + threadIdx.x) * kPacket - lead;
    if (at >= 0 && at + kPacket <= bytes) {
      *reinterpret_cast<ulonglong2*>(data + at) = {pattern, pattern};
    } else if (at < bytes) {
#pragma unroll 1
      for (int i = 0; i < kPacket; ++i) {
        if (at + i >= 0 && at + i < bytes)
          data[at + i] = static_cast<std::byte>(pattern >> i % 8 * 8);
      }
    }
  }
}

__global__ void write_bytes(const __grid_constant__ WriteGrid grid) {
  const std::size_t at = blockIdx.x * kFillThreads + threadIdx.x;
  if (at < grid.count) grid.to[at] = grid.bytes[at];
}

}  // namespace

const void* fill_kernel() { return reinterpret_cast<const void*>(&fill); }

const void* write_kernel() { return reinterpret_cast<const void*>(&write_bytes); }

}  // namespace fp8comm::detail::cuda
