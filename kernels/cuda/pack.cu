#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/window.cuh"

namespace fp8comm::detail::cuda {
namespace {

template <class Wide>
constexpr int kParts = kSpanBytes / sizeof(Values<Wide>);

template <class AnyGrid>
__device__ __forceinline__ void write_frame(const AnyGrid& grid) {
  const Frame& frame = grid.frame;
  const std::int64_t task = blockIdx.x - grid.job_tasks;
  if (task == 0 && threadIdx.x == 0 && frame.header_slot != nullptr) {
    *frame.header_slot = frame.header;
  }
  for (std::int64_t at = task * kPaddingPerTask + threadIdx.x * kChunk;
       at < (task + 1) * kPaddingPerTask && at < frame.padding_bytes; at += kThreads * kChunk) {
    *reinterpret_cast<uint4*>(frame.padding + at) = {};
  }
}

template <class Wide>
__device__ __forceinline__ std::uint32_t measure_line(Line line) {
  std::uint32_t most = 0;
#pragma unroll
  for (int part = 0; part < kParts<Wide>; ++part) {
    most = max(most, measure<Wide>(line.read<Values<Wide>>(part)));
  }
  return most;
}

/// The result of the amax kernel. A large group is shared with other blocks.
template <class Wide>
__device__ __forceinline__ void report(const Piece& piece, const Span& span, Line line,
                                       std::uint32_t amax) {
  if (has_e8m0_scales(piece.scaling)) {
    for (int part = 0; part * kMxBlock < span.count(); ++part) {
      span.amax()[part * piece.amax_strides[kColumnAxis]] =
          canonical_nan(measure<Wide>(line.read<Values<Wide>>(part)));
    }
  } else if (!has_large_groups(piece.scaling, piece.extent[kColumnAxis])) {
    if (span.starts_group()) *span.amax() = canonical_nan(amax);
  } else if (span.exists() && span.leader() == threadIdx.x) {
    atomicMax(&in_device_memory(span.amax()), canonical_nan(amax));
  }
}

/// Replaces the start of a line by its codes, and stores the scales. mx finds its own `amax`.
template <class Wide, bool kStochastic>
__device__ __forceinline__ void encode_line(const Piece& piece, const Span& span, Line line,
                                            std::uint32_t amax, const Frame& frame) {
  const std::uint64_t draw =
      !kStochastic
          ? 0
          : piece.rng_offset + (frame.device_rng_offset != nullptr ? *frame.device_rng_offset : 0) +
                (span.strided() - piece.strided) / sizeof(typename Wide::Storage);
  const bool mx = has_e8m0_scales(piece.scaling);
  const Format format = piece.format;
  const std::int64_t group = span.group();
  const int count = span.count();
  float scale = mx ? 0 : make_scale(piece, amax, group, span.starts_group());
#pragma unroll 1
  for (int part = 0; part * kMxBlock < count; ++part) {
    const auto values = line.read<Values<Wide>>(part);
    if (mx) {
      amax = piece.amax == nullptr
                 ? measure<Wide>(values)
                 : span.amax()[part * piece.amax_strides[kColumnAxis]] & ~kSignBit;
      scale = make_scale(piece, amax, group + part, true);
    }
    const std::uint64_t first = draw + part * kMxBlock;
    line.write(part, visit_format(format, [&]<Format kFormat>(FormatTag<kFormat>) {
                 return encode_all<Wide, kFormat, kStochastic>(values, scale, first);
               }));
  }
}

/// Replaces the start of a line of f32 by its values in a 16-bit type.
template <class Narrow>
__device__ __forceinline__ void narrow_line(Line line) {
#pragma unroll 1
  for (int part = 0; part < kParts<F32>; ++part) {
    const auto values = line.read<Values<F32>>(part);
    Values<Narrow> narrowed;
#pragma unroll
    for (int pair = 0; pair < kMxBlock / 2; ++pair)
      set_pair<Narrow>(narrowed, pair, get_pair<F32>(values, pair));
    line.write(part, narrowed);
  }
}

/// A task of several windows measures them backwards, then encodes them forwards from the one that
/// it still holds. Stochastic rounding has a kernel of its own, since it needs more registers.
template <bool kMayDraw, class AnyGrid>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    pack(const __grid_constant__ AnyGrid grid) {
  __shared__ std::uint32_t most[kThreads];  // By leader.
  if (blockIdx.x >= grid.job_tasks) return write_frame(grid);
  most[threadIdx.x] = 0;
  const Job& job = fetch_job(grid.jobs);
  const Piece& piece = job.piece;
  if (grid.frame.pad_pieces && blockIdx.x == job.first_task && threadIdx.x < kWireAlignment) {
    write_framing(piece, grid.frame, static_cast<int>(threadIdx.x));
  }

  const bool given = grid.kernel == Kernel::pack && piece.amax != nullptr;
  const bool measures = !given && !has_e8m0_scales(piece.scaling);
  const Line line(threadIdx.x);
  const int windows = job.windows;
#pragma unroll 1
  for (int step = 1 - windows; step < windows; ++step) {
    const Span span(job, abs(step));
    const Load<kSpanChunks> load(span.strided(), span.bytes(), job.read_limit);
    std::uint32_t amax = given && span.exists() ? *span.amax() & ~kSignBit : 0;
    load.finish();
    if (piece.element == Element::byte) return store<kSpanChunks>(span.codes(), span.count());
    if (piece.wire != Element::byte) {
      piece.wire == Element::bf16 ? narrow_line<BF16>(line) : narrow_line<F16>(line);
      return store<kSpanChunks / 2>(piece.codes + 2 * (span.codes() - piece.codes),
                                    2 * span.count());
    }

    if (measures && step <= 0) {
      visit_wide(piece.element, [&](auto wide) { amax = measure_line<decltype(wide)>(line); });
    }
    // A block of 16-bit values is one span, so warps need not wait for each other.
    if (measures && (!has_block_groups(piece.scaling) || piece.element == Element::f32)) {
      if (amax != 0) atomicMax(most + span.leader(), amax);
      if (step < 0) continue;
      __syncthreads();
      amax = most[span.leader()];
    }

    if (grid.kernel == Kernel::amax) {
      return visit_wide(piece.element,
                        [&](auto wide) { report<decltype(wide)>(piece, span, line, amax); });
    }
    visit_wide(piece.element, [&](auto wide) {
      kMayDraw&& piece.stochastic
          ? encode_line<decltype(wide), kMayDraw>(piece, span, line, amax, grid.frame)
          : encode_line<decltype(wide), false>(piece, span, line, amax, grid.frame);
    });
    store<kSpanChunks / 2>(span.codes(), span.count());
  }
}

__device__ unsigned long long replays = 0;

__global__ void count_replay(std::uint64_t* offset) {
  *offset = (atomicAdd(&replays, 1) + 1) * 0x9E3779B97F4A7C15U;
}

}  // namespace

const void* pack_kernel(bool stochastic) {
  return reinterpret_cast<const void*>(stochastic ? &pack<true, Grid> : &pack<false, Grid>);
}

const void* small_pack_kernel() { return reinterpret_cast<const void*>(&pack<false, SmallGrid>); }

const void* rng_offset_kernel() { return reinterpret_cast<const void*>(&count_replay); }

}  // namespace fp8comm::detail::cuda
