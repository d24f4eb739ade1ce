#include "kernels/cuda/launch.hpp"

#include <algorithm>
#include <climits>

#include "kernels/cuda/tasks.hpp"
#include "kernels/cuda/upload.hpp"
#include "src/runtime/cuda_check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail::cuda {

void launch(Kernel kernel, std::vector<Piece>& pieces, const Frame& frame, Stream stream) {
  std::int64_t tasks = 0;
  for (Piece& piece : pieces) {
    piece.first_task = static_cast<std::uint32_t>(tasks);
    tasks += Tasks(kernel, piece).count();
  }
  Grid grid{frame, kernel, static_cast<std::uint32_t>(pieces.size()),
            static_cast<std::uint32_t>(tasks)};
  tasks += std::max<std::int64_t>(ceil_div(frame.padding_bytes, kPaddingPerTask),
                                  frame.header_slot != nullptr ? 1 : 0);
  if (tasks == 0) return;
  FP8COMM_REQUIRE(tasks <= INT_MAX, "the call needs {} thread blocks; a launch takes {}", tasks,
                  INT_MAX);

  const bool fits = pieces.size() <= Grid::kInlinePieces;
  if (!fits && gpu::is_capturing(stream)) {
    throw Unsupported(fmt::format("a CUDA graph can capture a list of {} tensors, but not of {}",
                                  Grid::kInlinePieces, pieces.size()));
  }
  const Workspace table(*default_allocator(), fits ? 0 : pieces.size() * sizeof(Piece), stream);
  if (fits) {
    std::ranges::copy(pieces, grid.pieces.begin());
  } else {
    upload(table.data(), std::as_bytes(std::span(pieces)), stream);
    grid.uploaded = reinterpret_cast<const Piece*>(table.data());
  }
  void* argument = &grid;
  gpu::check(cudaLaunchKernel(kernel == Kernel::unpack ? unpack_kernel() : pack_kernel(),
                              dim3(static_cast<unsigned>(tasks)), dim3(kThreads), &argument, 0,
                              gpu::native(stream)),
             "cudaLaunchKernel");
}

}  // namespace fp8comm::detail::cuda
