#include <algorithm>

#include "kernels/cuda/upload.hpp"
#include "kernels/seal.hpp"

namespace fp8comm::detail::cuda {
namespace {

// It nearly always has nothing to fill, so its grid is small.
constexpr int kSealThreads = 256;
constexpr std::size_t kMostSealBlocks = 16;
constexpr std::size_t kBytesPerSealBlock = 64 << 20;

struct SealGrid {
  Seal seal;
  Table<Region, 16> outputs;
};

__global__ void __launch_bounds__(kSealThreads) seal_call(const __grid_constant__ SealGrid grid) {
  const Seal& seal = grid.seal;
  std::uint32_t failed = 0;
  if (threadIdx.x == 0) {
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(failed) : "l"(seal.failed) : "memory");
    if (blockIdx.x == 0)
      asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(seal.finished), "r"(seal.round) : "memory");
  }
  if (__syncthreads_or(failed != 0 ? 1 : 0) == 0) return;
  for (std::uint32_t i = 0; i < grid.outputs.count; ++i) {
    const auto [data, bytes, nan] = grid.outputs.data()[i];
    for (std::size_t at = blockIdx.x * kSealThreads + threadIdx.x; at < bytes;
         at += std::size_t{gridDim.x} * kSealThreads) {
      data[at] = nan;
    }
  }
}

}  // namespace

void launch_seal(const Seal& seal, std::span<const Region> outputs, Stream stream) {
  std::size_t bytes = 0;
  for (const Region& output : outputs) bytes += output.bytes;
  SealGrid grid{seal};
  const Upload table(grid.outputs, outputs, stream);
  const std::size_t blocks = std::min(1 + bytes / kBytesPerSealBlock, kMostSealBlocks);
  start_kernel(reinterpret_cast<const void*>(&seal_call), static_cast<std::int64_t>(blocks),
               kSealThreads, &grid, stream);
}

}  // namespace fp8comm::detail::cuda
