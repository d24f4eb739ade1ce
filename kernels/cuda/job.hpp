#pragma once

#include "kernels/piece.hpp"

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
  std::uint16_t task_spans = kThreads;
  std::uint16_t windows = 1;
  // Powers of two: the bytes of an element, and the extent of a scale group.
  std::uint8_t width_log = 0;
  std::uint8_t group_rows_log = 0;
  std::uint8_t group_columns_log = 0;
  bool by_tiles = false;
};

/// All but its first_task.
Job make_job(Kernel kernel, const Piece& piece);

std::int64_t task_count(const Job& job);

/// The one argument of every kernel. It fits the 4 KiB that any driver takes.
struct Grid {
  static constexpr std::size_t kInlineJobs = 16;

  Frame frame;
  Kernel kernel = Kernel::pack;
  std::uint32_t job_count = 0;
  std::uint32_t job_tasks = 0;  ///< Later blocks write the frame.
  const Job* uploaded = nullptr;
  std::array<Job, kInlineJobs> jobs;
};
static_assert(sizeof(Grid) <= 4096);

/// For cudaLaunchKernel. The first serves Kernel::amax too.
const void* pack_kernel();
const void* unpack_kernel();

}  // namespace fp8comm::detail::cuda
