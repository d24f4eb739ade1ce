#include "kernels/cuda/launch.hpp"

#include <algorithm>
#include <climits>
#include <vector>

#include "kernels/cuda/job.hpp"
#include "kernels/cuda/upload.hpp"
#include "src/runtime/cuda_check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail::cuda {

void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream) {
  std::int64_t tasks = 0;
  std::vector<Job> jobs;
  jobs.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    Job& job = jobs.emplace_back(make_job(kernel, piece));
    job.first_task = static_cast<std::uint32_t>(tasks);
    tasks += task_count(job);
  }
  Grid grid{frame, kernel, static_cast<std::uint32_t>(pieces.size()),
            static_cast<std::uint32_t>(tasks)};
  tasks += std::max<std::int64_t>(ceil_div(frame.padding_bytes, kPaddingPerTask),
                                  frame.header_slot != nullptr ? 1 : 0);
  if (tasks == 0) return;
  FP8COMM_REQUIRE(tasks <= INT_MAX, "the call needs {} thread blocks; a launch takes {}", tasks,
                  INT_MAX);

  const bool fits = pieces.size() <= Grid::kInlineJobs;
  if (!fits && gpu::is_capturing(stream)) {
    throw Unsupported(fmt::format("a CUDA graph can capture a list of {} tensors, but not of {}",
                                  Grid::kInlineJobs, pieces.size()));
  }
  const Workspace table(*default_allocator(), fits ? 0 : jobs.size() * sizeof(Job), stream);
  if (fits) {
    std::ranges::copy(jobs, grid.jobs.begin());
  } else {
    upload(table.data(), std::as_bytes(std::span(jobs)), stream);
    grid.uploaded = reinterpret_cast<const Job*>(table.data());
  }
  void* argument = &grid;
  gpu::check(cudaLaunchKernel(kernel == Kernel::unpack ? unpack_kernel() : pack_kernel(),
                              dim3(static_cast<unsigned>(tasks)), dim3(kThreads), &argument, 0,
                              gpu::native(stream)),
             "cudaLaunchKernel");
}

}  // namespace fp8comm::detail::cuda
