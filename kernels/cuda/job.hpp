#pragma once

#include "kernels/sum.hpp"

// How the work of a launch is divided. A job is one piece or sum. A task is the share of a job that
// one thread block takes. In pack and unpack, a thread takes a span, which is 256 bytes of one row
// of the tensor, and a task is one or more windows, each of one span for every thread.

namespace fp8comm::detail::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 128;
constexpr int kSpanBytes = 256;

static_assert(std::ranges::all_of(kScalings,
                                  [](const ScalingRow& row) {
                                    const bool is_short = row.columns < kBlock;
                                    return is_short == (row.scale == DType::e8m0fnu) &&
                                           (is_short ? row.columns == kMxBlock && row.rows == 1
                                                     : row.rows == 1 || row.rows == row.columns);
                                  }),
              "the CUDA kernels take square tiles, and give e8m0 scales to runs of kMxBlock and to "
              "nothing else");

/// Whether a group is a run of kBlock elements, and so one span, or two of f32.
FP8COMM_HOST_DEVICE bool has_block_groups(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.rows == 1 && row.columns == kBlock; };
  return row_passes<decltype(test)>(scaling);
}

/// A piece, with all that its threads would otherwise work out before their first load. A task that
/// must measure its scale groups holds whole ones: a tile, or some rows.
struct Job {
  Piece piece;
  const std::byte* read_limit = nullptr;  ///< The end of what the kernel reads.
  std::int64_t rows = 0;                  ///< The rows of all matrices together.
  std::int64_t row_spans = 0;
  // The count of scale groups along each side of a matrix.
  std::int64_t groups_down = 0;
  std::int64_t groups_across = 0;
  std::uint32_t first_task = 0;
  std::uint32_t sender_tasks = 0;
  std::uint16_t task_spans = kThreads;
  std::uint8_t windows = 1;
  std::uint8_t wire_bits = 8;
  // Base-2 logarithms of the bytes of an element, and of the extent of a scale group.
  std::uint8_t width_log = 0;
  std::uint8_t group_rows_log = 0;
  std::uint8_t group_columns_log = 0;
  bool by_tiles = false;

  [[nodiscard]] FP8COMM_HOST_DEVICE std::int64_t group_of(std::uint64_t matrix, std::uint64_t row,
                                                          std::uint64_t column) const {
    return (matrix * groups_down + (row >> group_rows_log)) * groups_across +
           (column >> group_columns_log);
  }
};

/// The caller sets `first_task` and `sender_tasks`.
Job make_job(Kernel kernel, const Piece& piece);

/// Whether its codes are packed. Only some kernels take those, so that the others stay small.
inline bool has_packed_codes(const Piece& piece) { return piece.wire_bits() < 8; }

/// The count of tasks for each of its senders.
std::int64_t task_count(const Job& job);

constexpr int kSumThreads = 128;
constexpr int kSumVector = 16;  ///< The neighbouring elements that a thread takes at once.
constexpr int kSumTask = 4096;  ///< What a thread block takes, with rows padded to whole vectors.

struct SumJob : Job, TermLayout {};

/// Whether its vectors are whole, aligned and rounded to nearest, and its codes lie alike in all
/// messages. Such sums have a kernel of their own, with fewer registers and less code.
bool is_regular(const Sum& sum);

}  // namespace fp8comm::detail::cuda
