#pragma once

#include "kernels/cuda/table.hpp"
#include "kernels/sum.hpp"

// How pieces are dealt to a grid. A thread takes a span, which is 256 bytes of one strided row. A
// thread block takes a task, in windows of one span a thread.

namespace fp8comm::detail::cuda {

constexpr int kThreads = 128;
constexpr int kSpanBytes = 256;
constexpr std::int64_t kPaddingPerTask = kThreads * kSpanBytes;

/// A piece, with all that its threads would otherwise work out before their first load. A task that
/// must measure its scale groups holds whole ones: a tile, or some rows.
struct Job {
  Piece piece;
  const std::byte* read_limit = nullptr;  ///< The end of what the kernel reads.
  std::int64_t rows = 0;                  ///< Through all matrices.
  std::int64_t row_spans = 0;
  // Scale groups in a matrix.
  std::int64_t groups_down = 0;
  std::int64_t groups_across = 0;
  std::uint32_t first_task = 0;
  std::uint32_t sender_tasks = 0;
  std::uint16_t task_spans = kThreads;
  std::uint16_t windows = 1;
  // Powers of two: the bytes of an element, and the extent of a scale group.
  std::uint8_t width_log = 0;
  std::uint8_t group_rows_log = 0;
  std::uint8_t group_columns_log = 0;
  bool by_tiles = false;

  [[nodiscard]] FP8COMM_BOTH std::int64_t group_of(std::uint64_t matrix, std::uint64_t row,
                                                   std::uint64_t column) const {
    return (matrix * groups_down + (row >> group_rows_log)) * groups_across +
           (column >> group_columns_log);
  }
};

/// All but its tasks.
Job make_job(Kernel kernel, const Piece& piece);

/// For each sender.
std::int64_t task_count(const Job& job);

/// The one argument of the kernels that pack and unpack.
template <std::size_t kJobs>
struct GridOf {
  Frame frame;
  Kernel kernel = Kernel::pack;
  std::uint32_t job_tasks = 0;  ///< Later blocks write the frame.
  Table<Job, kJobs> jobs;
};
using Grid = GridOf<16>;

/// A launch copies all of its argument, used or not, and that is much of a small call's time.
constexpr std::size_t kFewJobs = 4;
using SmallGrid = GridOf<kFewJobs>;

constexpr int kSumThreads = 128;
constexpr int kSumVector = 16;  ///< Neighbours that a thread takes at once.
constexpr int kSumTask = 4096;  ///< Elements.

struct SumJob : Job, Sources {};

/// Whether its vectors are whole and aligned, have one scale each, and are rounded to nearest, and
/// its codes lie alike in all messages. Such sums have a kernel of their own, with fewer registers
/// and a fifth of the code.
bool is_regular(const Sum& sum);

/// The one argument of the kernels that reduce.
struct SumGrid {
  Frame frame;
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool accumulates = false;
  Table<Term, 16> terms;
  Table<SumJob, 12> jobs;
};
static_assert(sizeof(Grid) <= 4096 && sizeof(SumGrid) <= 4096, "what any driver takes");

// For cudaLaunchKernel.
const void* pack_kernel(bool stochastic);  ///< It serves Kernel::amax too.
const void* unpack_kernel();
const void* small_pack_kernel();  ///< It never draws.
const void* small_unpack_kernel();
const void* sum_kernel(bool regular);
const void* combine_kernel();
/// One thread stores an offset for draws, which differs at each run.
const void* replay_kernel();

}  // namespace fp8comm::detail::cuda
