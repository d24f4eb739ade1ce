#include "kernels/cuda/launch.hpp"

#include <algorithm>
#include <climits>
#include <vector>

#include "kernels/cuda/job.hpp"
#include "kernels/cuda/upload.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail::cuda {
namespace {

/// A graph replays its arguments unchanged, so there the draws are offset on the device: by the
/// caller's key if it has one there, and otherwise by a count of replays.
class Replay {
 public:
  Replay(Frame& frame, bool draws, Stream stream)
      : offset_(*default_allocator(),
                draws && frame.replay == nullptr && gpu::is_capturing(stream) ? sizeof *frame.replay
                                                                              : 0,
                stream) {
    if (offset_.data() == nullptr) return;
    frame.replay = reinterpret_cast<const std::uint64_t*>(offset_.data());
    start_kernel(replay_kernel(), 1, 1, static_cast<void*>(&frame.replay), stream);
  }

 private:
  Workspace offset_;
};

}  // namespace

void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream) {
  std::int64_t tasks = 0;
  std::vector<Job> jobs;
  jobs.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    Job& job = jobs.emplace_back(make_job(kernel, piece));
    job.first_task = static_cast<std::uint32_t>(tasks);
    job.sender_tasks = static_cast<std::uint32_t>(task_count(job));
    tasks += task_count(job) * piece.senders;
  }
  const auto job_tasks = static_cast<std::uint32_t>(tasks);
  tasks += std::max<std::int64_t>(ceil_div(frame.padding_bytes, kPaddingPerTask),
                                  frame.header_slot != nullptr ? 1 : 0);
  if (tasks == 0) return;

  const bool unpacks = kernel == Kernel::unpack;
  const bool draws = kernel == Kernel::pack && std::ranges::any_of(pieces, &Piece::stochastic);
  const auto start = [&](auto grid, const void* entry) {
    const Upload table(grid.jobs, jobs, stream);
    const Replay replay(grid.frame, draws, stream);
    start_kernel(entry, tasks, kThreads, &grid, stream);
  };
  if (jobs.size() <= kFewJobs && !draws)
    return start(SmallGrid{frame, kernel, job_tasks},
                 unpacks ? small_unpack_kernel() : small_pack_kernel());
  start(Grid{frame, kernel, job_tasks}, unpacks ? unpack_kernel() : pack_kernel(draws));
}

void launch(std::span<const Sum> sums, const Terms& terms, const Frame* frame, Stream stream) {
  std::int64_t tasks = 0;
  std::vector<SumJob> jobs;
  jobs.reserve(sums.size());
  for (const Sum& sum : sums) {
    FP8COMM_REQUIRE(volume(group_counts(sum.result.extent, sum.result.scaling)) <= UINT_MAX,
                    "a part of a reduction has over 2^32 scales; use a smaller chunk_bytes");
    jobs.push_back({make_job(Kernel::unpack, sum.result), sum});
    jobs.back().first_task = static_cast<std::uint32_t>(tasks);
    tasks += ceil_div<std::int64_t>(volume(sum.result.extent), kSumTask);
  }
  if (tasks == 0) return;
  SumGrid grid{frame != nullptr ? *frame : Frame{}, terms.op, terms.divisor, terms.accumulates};
  const Upload term_table(grid.terms, terms.list, stream);
  const Upload job_table(grid.jobs, jobs, stream);
  const auto draws = [](const Sum& sum) { return sum.result.codes && sum.result.stochastic; };
  const Replay replay(grid.frame, std::ranges::any_of(sums, draws), stream);
  start_kernel(
      frame != nullptr ? sum_kernel(std::ranges::all_of(sums, is_regular)) : combine_kernel(),
      tasks, kSumThreads, &grid, stream);
}

}  // namespace fp8comm::detail::cuda
