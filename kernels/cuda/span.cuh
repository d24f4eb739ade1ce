#pragma once

#include "kernels/cuda/grids.hpp"

// How a thread finds its job, and its span within that.

namespace fp8comm::detail::cuda {

/// Finds the job that holds this block's task, and copies it to shared memory.
template <class AnyJob, std::size_t kInline>
__device__ __forceinline__ AnyJob& fetch_job(const Table<AnyJob, kInline>& table) {
  constexpr int kWords = sizeof(AnyJob) / sizeof(std::uint64_t);
  __shared__ std::uint64_t copy[kWords];
  const AnyJob* jobs = table.data();
  std::uint32_t first = 0;
  for (std::uint32_t end = table.count; end - first > 1;) {
    const std::uint32_t middle = (first + end) / 2;
    (jobs[middle].first_task <= blockIdx.x ? first : end) = middle;
  }
  if (threadIdx.x < kWords) {
    copy[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(jobs + first)[threadIdx.x];
  }
  __syncthreads();
  return *reinterpret_cast<AnyJob*>(copy);
}

/// A thread's span. It may lie outside the piece, or be the empty first span of an empty row.
class Span {
 public:
  __device__ __forceinline__ Span(const Job& job, int window) : job_(job) {
    const Index& extent = job.piece.extent;
    const std::uint32_t task = blockIdx.x - job.first_task;
    const std::uint32_t turn = window * kThreads + threadIdx.x;
    if (job.by_tiles) {
      const auto across = static_cast<std::uint32_t>(job.groups_across);
      const auto down = static_cast<std::uint32_t>(job.groups_down);
      const std::uint32_t halves_log = job.width_log - 1;
      const std::uint32_t band = task / across;
      matrix_ = band / down;
      row_ = band % down * kBlock + (turn >> halves_log);
      number_ = (std::uint64_t{task % across} << halves_log) + (turn & halves_log);
      exists_ = row_ < static_cast<std::uint64_t>(extent[kRowAxis]);
    } else {
      const std::uint64_t span = std::uint64_t{task} * job.task_spans + turn;
      row_ = span / job.row_spans;
      number_ = span - row_ * job.row_spans;
      exists_ = turn < job.task_spans && row_ < static_cast<std::uint64_t>(job.rows);
      if (job.rows > extent[kRowAxis]) {
        matrix_ = row_ / extent[kRowAxis];
        row_ -= matrix_ * extent[kRowAxis];
      }
    }
    if (extent[0] > 1) outer_ = matrix_ / extent[kMatrixAxis];
    const std::int64_t left = (extent[kColumnAxis] << job.width_log) - number_ * kSpanBytes;
    exists_ &= left > 0 || number_ == 0;
    bytes_ = !exists_ ? 0 : left < kSpanBytes ? static_cast<int>(left) : kSpanBytes;
  }

  [[nodiscard]] __device__ bool exists() const { return exists_; }
  [[nodiscard]] __device__ int bytes() const { return bytes_; }
  [[nodiscard]] __device__ int count() const { return bytes_ >> job_.width_log; }
  [[nodiscard]] __device__ int code_bytes(int bits) const {
    return bits == 8 ? count() : static_cast<int>(row_bytes(bits, count()));
  }

  [[nodiscard]] __device__ std::byte* strided() const {
    const Index& strides = job_.piece.strides;
    return job_.piece.strided + number_ * kSpanBytes +
           ((matrix_offset(strides) + row_ * strides[kRowAxis]) << job_.width_log);
  }

  /// Where it lies in the message, if an element has `bits` there.
  [[nodiscard]] __device__ std::byte* codes(int bits) const {
    const Index& extent = job_.piece.extent;
    const auto bytes = [&](std::uint64_t columns) -> std::uint64_t {
      return bits % 8 == 0 ? columns * (bits / 8) : row_bytes(bits, columns);
    };
    return job_.piece.codes + (matrix_ * extent[kRowAxis] + row_) * bytes(extent[kColumnAxis]) +
           bytes(column());
  }

  // These three are about the scale group of its first element.

  [[nodiscard]] __device__ std::int64_t group() const {
    return job_.group_of(matrix_, row_, column());
  }

  [[nodiscard]] __device__ std::uint32_t* amax() const {
    const Index& strides = job_.piece.amax_strides;
    return job_.piece.amax + matrix_offset(strides) +
           (row_ >> job_.group_rows_log) * strides[kRowAxis] +
           (column() >> job_.group_columns_log) * strides[kColumnAxis];
  }

  [[nodiscard]] __device__ bool starts_group() const {
    const std::uint64_t row_mask = (std::uint64_t{1} << job_.group_rows_log) - 1;
    const std::uint64_t column_mask = (std::uint64_t{1} << job_.group_columns_log) - 1;
    return exists_ && ((row_ & row_mask) | (column() & column_mask)) == 0 &&
           (matrix_ == 0 || !has_one_group(job_.piece.scaling));
  }

  /// The first thread of the window whose span lies in the same scale group.
  [[nodiscard]] __device__ unsigned leader() const {
    const Scaling scaling = job_.piece.scaling;
    if (has_block_groups(scaling)) return threadIdx.x & -job_.width_log;
    return has_row_groups(scaling) && number_ < threadIdx.x ? threadIdx.x - number_ : 0;
  }

 private:
  [[nodiscard]] __device__ std::uint64_t column() const {
    return number_ * kSpanBytes >> job_.width_log;
  }

  [[nodiscard]] __device__ std::uint64_t matrix_offset(const Index& strides) const {
    if (matrix_ == 0) return 0;
    const std::uint64_t inner = matrix_ - outer_ * job_.piece.extent[kMatrixAxis];
    return outer_ * strides[0] + inner * strides[kMatrixAxis];
  }

  const Job& job_;
  std::uint64_t outer_ = 0;
  std::uint64_t matrix_ = 0;  ///< Counted through the outer axis.
  std::uint64_t row_;
  std::uint64_t number_;  ///< Which span of its row it is.
  int bytes_;
  bool exists_;
};

}  // namespace fp8comm::detail::cuda
