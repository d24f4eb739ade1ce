#include "src/runtime/cuda/launch.hpp"

#include <algorithm>
#include <climits>
#include <optional>
#include <vector>

#include "src/runtime/cuda/upload.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail::cuda {
namespace {

/// A CUDA graph replays its kernels' arguments unchanged, and would repeat its random numbers. So
/// under capture they are offset on the device: by the caller's key if that has a part there, and
/// otherwise by a count of launches, which this queues. It must live until the launch is queued.
class GraphRngOffset {
 public:
  GraphRngOffset(Frame& frame, bool stochastic, Stream stream) {
    auto& offset = frame.device_rng_offset;
    if (!stochastic || offset != nullptr || !gpu::is_capturing(stream)) return;
    memory_.emplace(*default_allocator(), sizeof *offset, stream);
    offset = reinterpret_cast<const std::uint64_t*>(memory_->data());
    start_kernel(rng_offset_kernel(), 1, 1, static_cast<void*>(&offset), stream);
  }

 private:
  std::optional<Workspace> memory_;
};

/// The kernel takes each row in runs of `vector` elements.
void launch_reduction(const void* kernel, std::int64_t vector, std::span<const Sum> sums,
                      const Terms& terms, const Frame& frame, Stream stream) {
  std::int64_t tasks = 0;
  std::vector<SumJob> jobs;
  jobs.reserve(sums.size());
  for (const Sum& sum : sums) {
    FP8COMM_REQUIRE(volume(group_counts(sum.result.extent, sum.result.scaling)) <= UINT_MAX,
                    "a part of a reduction has over 2^32 scales; use a smaller chunk_bytes");
    jobs.push_back({make_job(Kernel::unpack, sum.result), sum});
    jobs.back().first_task = static_cast<std::uint32_t>(tasks);
    const std::int64_t columns = round_up(sum.result.extent[kColumnAxis], vector);
    tasks += ceil_div<std::int64_t>(row_count(sum.result.extent) * columns, kSumTask);
  }
  if (tasks == 0) return;
  SumGrid grid{frame, terms.op, terms.divisor, terms.accumulates};
  const Upload term_table(grid.terms, terms.list, stream);
  const Upload job_table(grid.jobs, jobs, stream);
  const auto stochastic = [](const Sum& sum) { return sum.result.codes && sum.result.stochastic; };
  const GraphRngOffset rng_offset(grid.frame, std::ranges::any_of(sums, stochastic), stream);
  start_kernel(kernel, tasks, kSumThreads, &grid, stream);
}

}  // namespace

void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream) {
  const bool unpacks = kernel == Kernel::unpack;
  const bool stochastic = kernel == Kernel::pack && std::ranges::any_of(pieces, &Piece::stochastic);
  const bool packed = kernel != Kernel::amax && std::ranges::any_of(pieces, has_packed_codes);
  const auto start = [&](auto grid, const void* entry) {
    std::int64_t tasks = 0;
    std::int64_t rereading_tasks = 0;
    const Upload table(grid.jobs, pieces.size(), stream, [&](std::size_t i) {
      Job job = make_job(kernel, pieces[i]);
      const std::int64_t sender_tasks = task_count(job);
      job.first_task = static_cast<std::uint32_t>(tasks);
      job.sender_tasks = static_cast<std::uint32_t>(sender_tasks);
      tasks += sender_tasks * job.piece.senders;
      if (job.windows > 1) rereading_tasks += sender_tasks;
      return job;
    });
    grid.job_tasks = static_cast<std::uint32_t>(tasks);
    tasks += std::max<std::int64_t>(ceil_div(frame.padding_bytes, kPaddingPerTask),
                                    frame.header_slot != nullptr ? 1 : 0);
    if (tasks == 0) return;
    const GraphRngOffset rng_offset(grid.frame, stochastic, stream);
    start_kernel(entry, tasks, kThreads, &grid, stream,
                 2 * rereading_tasks > tasks ? kRereadingTaskPadding : 0);
  };
  if (pieces.size() <= kFewJobs && !stochastic && !packed)
    return start(SmallGrid{frame, kernel}, unpacks ? small_unpack_kernel() : small_pack_kernel());
  start(Grid{frame, kernel}, unpacks ? unpack_kernel(packed) : pack_kernel(stochastic, packed));
}

void launch(std::span<Sum> sums, const Terms& terms, const Frame& frame, Stream stream) {
  // One odd vector among a layer's matrices must not send them all to the slower kernel.
  const auto irregular = std::ranges::partition(sums, is_regular);
  const bool packed = std::ranges::any_of(sums, has_packed_codes, &Sum::result);
  launch_reduction(sum_kernel(true, packed), kSumVector, {sums.begin(), irregular.begin()}, terms,
                   frame, stream);
  launch_reduction(sum_kernel(false, packed), kSumVector, irregular, terms, frame, stream);
}

void launch(std::span<const Sum> plain_sums, const Terms& terms, Stream stream) {
  launch_reduction(plain_reduce_kernel(), 1, plain_sums, terms, {}, stream);
}

void launch(const PeerStatus& status, std::span<const OutputRegion> outputs, Stream stream) {
  // It nearly always has nothing to fill, so it gets few blocks.
  constexpr std::size_t kMostBlocks = 16;
  constexpr std::size_t kBytesPerBlock = 64 << 20;
  std::size_t bytes = 0;
  for (const OutputRegion& output : outputs) bytes += output.bytes;
  PoisonGrid grid{status};
  const Upload table(grid.outputs, outputs, stream);
  const auto blocks = static_cast<int>(std::min(1 + bytes / kBytesPerBlock, kMostBlocks));
  start_kernel(poison_kernel(), blocks, kFillThreads, &grid, stream);
}

void launch(CopyList& list, Stream stream) {
  std::int64_t tasks = 0;
  for (Copy& copy : list.copies) {
    copy.first_task = static_cast<std::uint32_t>(tasks);
    tasks += task_count(copy, std::span(list.axes).subspan(copy.first_axis, copy.axis_count));
    if (tasks > INT_MAX) throw Unsupported("the copies need more than the 2^31 warps of a launch");
  }
  CopyGrid grid{static_cast<std::uint32_t>(tasks)};
  const Upload copy_table(grid.copies, list.copies, stream);
  const Upload axis_table(grid.axes, list.axes, stream);
  start_kernel(copy_kernel(), ceil_div<std::int64_t>(tasks, kCopyTasksPerBlock), kThreads, &grid,
               stream);
}

void launch(std::span<std::byte> to_fill, std::uint64_t pattern, Stream stream) {
  const auto lead = reinterpret_cast<std::uintptr_t>(to_fill.data()) % kCacheLine;
  FillGrid grid{to_fill.data(), std::ssize(to_fill), static_cast<std::int64_t>(lead), pattern};
  start_kernel(fill_kernel(), ceil_div(grid.lead + grid.bytes, kFillTaskBytes), kFillThreads, &grid,
               stream);
}

void launch(std::span<AdamWJob> jobs, const AdamWRule& rule, Stream stream) {
  std::int64_t tasks = 0;
  for (AdamWJob& job : jobs) {
    job.first_task = static_cast<std::uint32_t>(tasks);
    tasks += ceil_div(job.count, kAdamWTask);
  }
  if (tasks == 0) return;
  AdamWGrid grid{rule};
  const Upload table(grid.jobs, jobs, stream);
  start_kernel(adamw_kernel(), tasks, kThreads, &grid, stream);
}

void launch(MomentJob job, Stream stream) {
  start_kernel(moment_kernel(), ceil_div(job.count, kMomentTask), kThreads, &job, stream);
}

}  // namespace fp8comm::detail::cuda
