#include "kernels/cuda/span.cuh"
#include "kernels/plain_reduce.hpp"

namespace fp8comm::detail::cuda {
namespace {

__global__ void __launch_bounds__(kSumThreads, 6)
    plain_reduce(const __grid_constant__ SumGrid grid) {
  constexpr int kAtOnce = 8;
  const SumJob& job = fetch_job(grid.jobs);
  const Terms terms{{grid.terms.data(), grid.terms.count}, grid.op, grid.divisor};
  const std::int64_t first = std::int64_t{blockIdx.x - job.first_task} * kSumTask + threadIdx.x;
  visit_plain(job.own_dtype, [&](const auto& type) {
#pragma unroll 1
    for (int at = 0; at < kSumTask; at += kAtOnce * kSumThreads) {
      reduce_elements<kAtOnce>(type, job, job.piece, terms, first + at, kSumThreads);
    }
  });
}

}  // namespace

const void* plain_reduce_kernel() { return reinterpret_cast<const void*>(&plain_reduce); }

}  // namespace fp8comm::detail::cuda
