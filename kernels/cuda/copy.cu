#include "kernels/cuda/window.cuh"

// A task here is a warp's, not a block's, so that a piece of a few KiB leaves few threads idle.

namespace fp8comm::detail::cuda {
namespace {

/// The units that a thread has in flight.
constexpr int kTurns = 4;

/// Where a step of some axes lies. What is left of `index` is zero unless it was beyond them.
struct Place {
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

/// By a whole warp: brings up to a span of each thread's `bytes` into its line.
__device__ __forceinline__ int load_span(const Copy& copy, const CopyAxis* axes,
                                         std::int64_t offset, std::int64_t bytes) {
  const int count = bytes < kSpanBytes ? static_cast<int>(bytes) : kSpanBytes;
  Load<kSpanChunks>(const_cast<std::byte*>(copy.from) + offset, count, source_end(copy, axes))
      .finish();
  return count;
}

/// Each thread takes a span of one run.
__device__ __forceinline__ void copy_runs(const Copy& copy, const CopyAxis* axes,
                                          std::uint64_t task) {
  Place place{task * kWarp + lane()};
  const std::int64_t start = place.take(ceil_div<std::int64_t>(copy.run, kSpanBytes)) * kSpanBytes;
#pragma unroll 1
  for (std::uint32_t i = 0; i < copy.axis_count; ++i) place.follow(axes[i]);
  const int bytes =
      load_span(copy, axes, place.from + start, place.index == 0 ? copy.run - start : 0);
  store<kSpanChunks>(copy.to + place.to + start, bytes);
}

/// Each thread reads a span along axis 1, and a warp writes its threads' units side by side.
__device__ __forceinline__ void copy_transposed(const Copy& copy, const CopyAxis* axes,
                                                std::uint64_t task) {
  const CopyAxis across = axes[0];
  const CopyAxis down = axes[1];
  const std::int64_t down_bytes = down.length * copy.run;
  Place place{task};
  const std::int64_t column =
      place.take(ceil_div<std::int64_t>(across.length, kWarp)) * kWarp + lane();
  const std::int64_t start =
      place.take(ceil_div<std::int64_t>(down_bytes, kSpanBytes)) * kSpanBytes;
#pragma unroll 1
  for (std::uint32_t i = 2; i < copy.axis_count; ++i) place.follow(axes[i]);
  const int bytes = load_span(copy, axes, place.from + column * across.from + start,
                              column < across.length ? down_bytes - start : 0);

  const Line line(threadIdx.x);
  visit_unit(copy.unit, [&](auto unit) {
    using Unit = decltype(unit);
    constexpr int kWidth = sizeof(Unit);
    std::byte* to = copy.to + place.to + column * kWidth + start / kWidth * down.to;
#pragma unroll 4
    for (int at = 0; at < bytes; at += kWidth, to += down.to) {
      in_device_memory(reinterpret_cast<Unit*>(to)) =
          reinterpret_cast<const Unit*>(&line[at / kChunk])[at % kChunk / kWidth];
    }
  });
}

/// Neighbouring threads take units that are neighbours in the target.
__device__ __forceinline__ void copy_units(const Copy& copy, const CopyAxis* axes,
                                           std::uint64_t task) {
  Place places[kTurns];
  const CopyAxis within_run{copy.run / copy.unit, copy.unit, copy.unit};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    places[turn].index = (task * kTurns + turn) * kWarp + lane();
  }
#pragma unroll 1
  for (int i = within_run.length > 1 ? -1 : 0; i < static_cast<int>(copy.axis_count); ++i) {
    CopyAxis axis = within_run;
    if (i >= 0) axis = axes[i];
#pragma unroll
    for (Place& place : places) place.follow(axis);
  }
  visit_unit(copy.unit, [&](auto unit) {
    using Unit = decltype(unit);
    // An index beyond the end has wrapped around to some other unit, which is harmless to read.
    Unit values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      values[turn] = in_device_memory(reinterpret_cast<const Unit*>(copy.from + places[turn].from));
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (places[turn].index != 0) continue;
      in_device_memory(reinterpret_cast<Unit*>(copy.to + places[turn].to)) = values[turn];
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
    case CopyMethod::units:
      return copy_units(copy, axes, task - copy.first_task);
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
             : ceil_div<std::int64_t>(steps * (copy.run / copy.unit), kTurns * kWarp);
}

const void* copy_kernel() { return reinterpret_cast<const void*>(&run_copies); }

}  // namespace fp8comm::detail::cuda
