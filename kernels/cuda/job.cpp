#include "kernels/cuda/job.hpp"

#include <algorithm>
#include <bit>

namespace fp8comm::detail::cuda {
namespace {

std::uint8_t log2_of(std::int64_t power) {
  return std::countr_zero(static_cast<std::uint64_t>(power));
}

const std::byte* read_limit(Kernel kernel, const Piece& piece) {
  const std::int64_t count = volume(piece.extent);
  if (kernel == Kernel::unpack) {
    return piece.codes == nullptr ? nullptr
                                  : piece.codes + row_count(piece.extent) * piece.wire_row_bytes();
  }
  Index last = piece.extent;
  for (std::int64_t& length : last) --length;
  return piece.strided +
         (count == 0 ? 0 : dot(last, piece.strides) + 1) * element_bytes(piece.element);
}

}  // namespace

Job make_job(Kernel kernel, const Piece& piece) {
  const std::int64_t columns = piece.extent[kColumnAxis];
  const std::int64_t width = element_bytes(piece.element);
  const Index group = group_extent(piece.scaling);
  const Index groups = group_counts(piece.extent, piece.scaling);
  // A block of f32 is two spans, which must not fall into different tasks.
  const std::int64_t block_spans = piece.element == Element::f32 ? 2 : 1;

  Job job{piece, read_limit(kernel, piece), row_count(piece.extent)};
  job.row_spans = ceil_div(std::max<std::int64_t>(columns, 1), kBlock) * block_spans;
  if (piece.element == Element::byte)  // A span holds two blocks of them.
    job.row_spans = ceil_div<std::int64_t>(job.row_spans, kSpanBytes / kBlock);
  job.groups_down = groups[kRowAxis];
  job.groups_across = groups[kColumnAxis];
  job.wire_bits = piece.wire_bits();
  job.width_log = log2_of(width);
  job.group_rows_log = log2_of(group[kRowAxis]);
  job.group_columns_log = log2_of(group[kColumnAxis]);
  if (has_one_group(piece.scaling)) {  // Every matrix is in the first one's group.
    job.groups_down = 0;
    job.piece.amax_strides = {};
  }

  const bool measures = kernel == Kernel::amax || (kernel == Kernel::pack && piece.amax == nullptr);
  if (!measures || has_large_groups(piece.scaling, columns)) return job;
  if (has_row_groups(piece.scaling)) {
    job.task_spans = std::max<std::int64_t>(kThreads / job.row_spans, 1) * job.row_spans;
  } else if (has_tile_groups(piece.scaling)) {
    job.task_spans = kBlock * block_spans;
    job.by_tiles = true;
  }
  job.windows = ceil_div<int>(job.task_spans, kThreads);
  return job;
}

bool is_regular(const Sum& sum) {
  const Piece& result = sum.result;
  const auto is_aligned = [](const void* data) {
    return reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  };
  if (result.has_scales() && sum.forwarded_offset != 0) return false;
  return result.extent[kColumnAxis] % kSumVector == 0 && is_aligned(sum.own) &&
         (result.codes != nullptr ? !result.stochastic : is_aligned(result.strided));
}

std::int64_t task_count(const Job& job) {
  if (job.by_tiles) return volume(group_counts(job.piece.extent, job.piece.scaling));
  // Dividing by a constant is much quicker, which shows in a list of many small tensors.
  const std::int64_t spans = job.rows * job.row_spans;
  return job.task_spans == kThreads ? ceil_div<std::int64_t>(spans, kThreads)
                                    : ceil_div<std::int64_t>(spans, job.task_spans);
}

}  // namespace fp8comm::detail::cuda
