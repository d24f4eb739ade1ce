#include "kernels/cuda/grids.hpp"

namespace fp8comm::detail::cuda {
namespace {

__global__ void __launch_bounds__(kFillThreads)
    poison_on_failure(const __grid_constant__ PoisonGrid grid) {
  const PeerStatus& status = grid.status;
  std::uint32_t failed = 0;
  if (threadIdx.x == 0) {
    asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(failed) : "l"(status.failed) : "memory");
    if (blockIdx.x == 0)
      asm volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(status.finished), "r"(status.round)
                   : "memory");
  }
  if (__syncthreads_or(failed != 0 ? 1 : 0) == 0) return;
  for (std::uint32_t i = 0; i < grid.outputs.count; ++i) {
    const auto [data, bytes, nan] = grid.outputs.data()[i];
    for (std::size_t at = blockIdx.x * kFillThreads + threadIdx.x; at < bytes;
         at += std::size_t{gridDim.x} * kFillThreads) {
      data[at] = nan;
    }
  }
}

}  // namespace

const void* poison_kernel() { return reinterpret_cast<const void*>(&poison_on_failure); }

}  // namespace fp8comm::detail::cuda
