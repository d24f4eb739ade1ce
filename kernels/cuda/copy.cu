#include "kernels/cuda/warp_copy.cuh"

// Here a warp takes a task, and not a thread block, so that a copy of a few KiB leaves few threads
// idle.

namespace fp8comm::detail::cuda {
namespace {

/// The granules that a thread has in flight.
constexpr int kTurns = 4;

/// Turns a flat index into offsets in the source and the target, one axis at a time. In the end
/// `index` is zero, unless it lay beyond the last step.
struct Cursor {
  std::uint64_t index;
  std::int64_t from = 0;
  std::int64_t to = 0;

  /// Takes the innermost coordinate out of the index.
  __device__ __forceinline__ std::int64_t take(std::uint64_t length) {
    const std::uint64_t outer = index / length;
    const std::uint64_t coordinate = index - outer * length;
    index = outer;
    return static_cast<std::int64_t>(coordinate);
  }

  __device__ __forceinline__ void follow(const CopyAxis& axis) {
    const std::int64_t coordinate = take(axis.length);
    from += coordinate * axis.from;
    to += coordinate * axis.to;
  }
};

/// One past the last byte that a copy reads.
__device__ __forceinline__ const std::byte* source_end(const Copy& copy, const CopyAxis* axes) {
  const std::byte* end = copy.from + copy.run;
#pragma unroll 1
  for (std::uint32_t i = 0; i < copy.axis_count; ++i) end += (axes[i].length - 1) * axes[i].from;
  return end;
}

/// A whole warp calls it. It loads up to a span of each thread's `bytes` into that thread's buffer.
__device__ __forceinline__ int load_span(const Copy& copy, const CopyAxis* axes,
                                         std::int64_t offset, std::int64_t bytes) {
  const int count = bytes < kSpanBytes ? static_cast<int>(bytes) : kSpanBytes;
  WarpLoad<kSpanPackets>(const_cast<std::byte*>(copy.from) + offset, count, source_end(copy, axes))
      .finish();
  return count;
}

/// Each thread takes a span of one run.
__device__ __forceinline__ void copy_runs(const Copy& copy, const CopyAxis* axes,
                                          std::uint64_t task) {
  Cursor cursor{task * kWarp + lane()};
  const std::int64_t start = cursor.take(ceil_div<std::int64_t>(copy.run, kSpanBytes)) * kSpanBytes;
#pragma unroll 1
  for (std::uint32_t i = 0; i < copy.axis_count; ++i) cursor.follow(axes[i]);
  const int bytes =
      load_span(copy, axes, cursor.from + start, cursor.index == 0 ? copy.run - start : 0);
  warp_store<kSpanPackets>(copy.to + cursor.to + start, bytes);
}

/// Each thread reads a span along axis 1, and a warp writes its threads' granules side by side.
__device__ __forceinline__ void copy_transposed(const Copy& copy, const CopyAxis* axes,
                                                std::uint64_t task) {
  const CopyAxis across = axes[0];
  const CopyAxis down = axes[1];
  const std::int64_t down_bytes = down.length * copy.run;
  Cursor cursor{task};
  const std::int64_t column =
      cursor.take(ceil_div<std::int64_t>(across.length, kWarp)) * kWarp + lane();
  const std::int64_t start =
      cursor.take(ceil_div<std::int64_t>(down_bytes, kSpanBytes)) * kSpanBytes;
#pragma unroll 1
  for (std::uint32_t i = 2; i < copy.axis_count; ++i) cursor.follow(axes[i]);
  const int bytes = load_span(copy, axes, cursor.from + column * across.from + start,
                              column < across.length ? down_bytes - start : 0);

  const SpanBuffer buffer(threadIdx.x);
  visit_granule(copy.granule, [&](auto granule) {
    using Granule = decltype(granule);
    constexpr int kWidth = sizeof(Granule);
    std::byte* to = copy.to + cursor.to + column * kWidth + start / kWidth * down.to;
#pragma unroll 4
    for (int at = 0; at < bytes; at += kWidth, to += down.to) {
      in_device_memory(reinterpret_cast<Granule*>(to)) =
          reinterpret_cast<const Granule*>(&buffer[at / kPacket])[at % kPacket / kWidth];
    }
  });
}

/// Neighbouring threads take granules that are neighbours in the target.
__device__ __forceinline__ void copy_granules(const Copy& copy, const CopyAxis* axes,
                                              std::uint64_t task) {
  Cursor cursors[kTurns];
  const CopyAxis within_run{copy.run / copy.granule, copy.granule, copy.granule};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    cursors[turn].index = (task * kTurns + turn) * kWarp + lane();
  }
#pragma unroll 1
  for (int i = within_run.length > 1 ? -1 : 0; i < static_cast<int>(copy.axis_count); ++i) {
    CopyAxis axis = within_run;
    if (i >= 0) axis = axes[i];
#pragma unroll
    for (Cursor& cursor : cursors) cursor.follow(axis);
  }
  visit_granule(copy.granule, [&](auto granule) {
    using Granule = decltype(granule);
    // An index beyond the end has wrapped around to some other granule, which is harmless to read.
    Granule values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      values[turn] =
          in_device_memory(reinterpret_cast<const Granule*>(copy.from + cursors[turn].from));
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (cursors[turn].index != 0) continue;
      in_device_memory(reinterpret_cast<Granule*>(copy.to + cursors[turn].to)) = values[turn];
    }
  });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    run_copies(const __grid_constant__ CopyGrid grid) {
  const std::uint32_t task = blockIdx.x * kCopyTasksPerBlock + threadIdx.x / kWarp;
  if (task >= grid.task_count) return;
  const Copy* copies = grid.copies.data();
  std::uint32_t first = 0;
  for (std::uint32_t end = grid.copies.count; end - first > 1;) {
    const std::uint32_t middle = (first + end) / 2;
    (copies[middle].first_task <= task ? first : end) = middle;
  }
  const Copy copy = copies[first];
  const CopyAxis* axes = grid.axes.data() + copy.first_axis;

  switch (copy.method) {
    case CopyMethod::runs:
      return copy_runs(copy, axes, task - copy.first_task);
    case CopyMethod::transposed:
      return copy_transposed(copy, axes, task - copy.first_task);
    case CopyMethod::granules:
      return copy_granules(copy, axes, task - copy.first_task);
  }
}

}  // namespace

std::int64_t task_count(const Copy& copy, std::span<const CopyAxis> axes) {
  const bool transposed = copy.method == CopyMethod::transposed;
  std::int64_t steps = 1;
  for (const CopyAxis& axis : axes.subspan(transposed ? 2 : 0)) steps *= axis.length;
  if (transposed) {
    return steps * ceil_div<std::int64_t>(axes[0].length, kWarp) *
           ceil_div<std::int64_t>(axes[1].length * copy.run, kSpanBytes);
  }
  return copy.method == CopyMethod::runs
             ? ceil_div<std::int64_t>(steps * ceil_div<std::int64_t>(copy.run, kSpanBytes), kWarp)
             : ceil_div<std::int64_t>(steps * (copy.run / copy.granule), kTurns * kWarp);
}

const void* copy_kernel() { return reinterpret_cast<const void*>(&run_copies); }

}  // namespace fp8comm::detail::cuda
