#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/warp_copy.cuh"

namespace fp8comm::detail::cuda {
namespace {

template <class Wide>
constexpr int kBatches = kSpanBytes / sizeof(Values<Wide>);

template <class AnyGrid>
__device__ __forceinline__ void write_frame(const AnyGrid& grid) {
  const Frame& frame = grid.frame;
  const std::int64_t task = blockIdx.x - grid.job_tasks;
  if (task == 0 && threadIdx.x == 0 && frame.header_slot != nullptr) {
    *frame.header_slot = frame.header;
  }
  for (std::int64_t at = task * kPaddingPerTask + threadIdx.x * kPacket;
       at < (task + 1) * kPaddingPerTask && at < frame.padding_bytes; at += kThreads * kPacket) {
    *reinterpret_cast<uint4*>(frame.padding + at) = {};
  }
}

template <class Wide>
__device__ __forceinline__ std::uint32_t measure_span(SpanBuffer buffer) {
  std::uint32_t largest = 0;
#pragma unroll
  for (int batch = 0; batch < kBatches<Wide>; ++batch) {
    largest = max(largest, measure<Wide>(buffer.read<Values<Wide>>(batch)));
  }
  return largest;
}

/// Stores the result of Kernel::amax. Other thread blocks may share a large group.
template <class Wide>
__device__ __forceinline__ void store_amax(const Piece& piece, const Span& span, SpanBuffer buffer,
                                           std::uint32_t amax) {
  const auto store = [&](std::uint32_t* entry, std::uint32_t value, bool is_shared) {
    if (piece.marks_non_finite) {
      if (value >= kInfBits) *entry = kNanBits;
    } else if (is_shared) {
      atomicMax(&in_device_memory(entry), canonical_nan(value));
    } else {
      *entry = canonical_nan(value);
    }
  };
  if (has_e8m0_scales(piece.scaling)) {
    for (int batch = 0; batch * kMxBlock < span.count(); ++batch) {
      store(span.amax() + batch * piece.amax_strides[kColumnAxis],
            measure<Wide>(buffer.read<Values<Wide>>(batch)), false);
    }
    return;
  }
  const bool is_large = has_large_groups(piece.scaling, piece.extent[kColumnAxis]);
  if (is_large ? span.exists() && span.leader() == threadIdx.x : span.starts_group())
    store(span.amax(), amax, is_large);
}

/// Replaces the start of the buffer by its codes, and stores the scales. `amax` is ignored for e8m0
/// scales, whose groups are smaller than a span.
template <class Wide, bool kStochastic, bool kMayBePacked>
__device__ __forceinline__ void encode_span(const Piece& piece, const Span& span, SpanBuffer buffer,
                                            std::uint32_t amax, const Frame& frame) {
  const auto counter = static_cast<std::uint32_t>(
      !kStochastic
          ? 0
          : piece.rng_offset + (frame.device_rng_offset != nullptr ? *frame.device_rng_offset : 0) +
                (span.strided() - piece.strided) / sizeof(typename Wide::Storage));
  const bool e8m0 = has_e8m0_scales(piece.scaling);
  const Format format = piece.format;
  const std::int64_t group = span.group();
  const int count = span.count();
  float scale = e8m0 ? 0 : make_scale<kMayBePacked>(piece, amax, group, span.starts_group());
#pragma unroll 1
  for (int batch = 0; batch * kMxBlock < count; ++batch) {
    const auto values = buffer.read<Values<Wide>>(batch);
    if (e8m0) {
      amax = piece.amax == nullptr
                 ? measure<Wide>(values)
                 : span.amax()[batch * piece.amax_strides[kColumnAxis]] & ~kSignBit;
      scale = make_scale<kMayBePacked>(piece, amax, group + batch, true);
    }
    visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
      buffer.write(
          batch, encode_all<Wide, kFormat, kStochastic>(values, scale, counter + batch * kMxBlock));
    });
  }
}

/// Replaces the start of a buffer of f32 by its values in a 16-bit type.
template <class Narrow>
__device__ __forceinline__ void narrow_span(SpanBuffer buffer) {
#pragma unroll 1
  for (int batch = 0; batch < kBatches<F32>; ++batch) {
    const auto values = buffer.read<Values<F32>>(batch);
    Values<Narrow> narrowed;
#pragma unroll
    for (int pair = 0; pair < kMxBlock / 2; ++pair)
      set_pair<Narrow>(narrowed, pair, get_pair<F32>(values, pair));
    buffer.write(batch, narrowed);
  }
}

/// A task of several windows measures them from the last to the first, and then encodes them from
/// the first, which it still holds, to the last. The code for stochastic rounding and for packed
/// formats is kept from the launches that need neither.
template <bool kMayBeStochastic, bool kMayBePacked, class AnyGrid>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm + 1)
    pack(const __grid_constant__ AnyGrid grid) {
  __shared__ std::uint32_t largest[kThreads];  // Each group's amax, at the index of its leader.
  if (blockIdx.x >= grid.job_tasks) return write_frame(grid);
  largest[threadIdx.x] = 0;
  const Job& job = fetch_job(grid.jobs);
  const Piece& piece = job.piece;
  if (grid.frame.pad_pieces && blockIdx.x == job.first_task && threadIdx.x < kWireAlignment) {
    write_framing(piece, grid.frame, static_cast<int>(threadIdx.x));
  }

  const bool given = grid.kernel == Kernel::pack && piece.amax != nullptr;
  const bool measures = !given && !has_e8m0_scales(piece.scaling);
  const SpanBuffer buffer(threadIdx.x);
  const int windows = job.windows;
#pragma unroll 1
  for (int step = 1 - windows; step < windows; ++step) {
    const Span span(job, abs(step));
    const WarpLoad<kSpanPackets> load(span.strided(), span.bytes(), job.read_limit);
    std::uint32_t amax = given && span.exists() ? *span.amax() & ~kSignBit : 0;
    load.finish();
    if (piece.element == Element::byte)
      return warp_store<kSpanPackets>(span.codes(8), span.count());
    if (piece.wire != Element::byte) {
      piece.wire == Element::bf16 ? narrow_span<BF16>(buffer) : narrow_span<F16>(buffer);
      return warp_store<kSpanPackets / 2>(span.codes(16), 2 * span.count());
    }

    if (measures && step <= 0) {
      visit_wide(piece.element, [&](auto wide) { amax = measure_span<decltype(wide)>(buffer); });
    }
    // A block of 16-bit values is one span, so warps need not wait for each other.
    if (measures && (!has_block_groups(piece.scaling) || piece.element == Element::f32)) {
      if (amax != 0) atomicMax(largest + span.leader(), amax);
      if (step < 0) continue;
      __syncthreads();
      amax = largest[span.leader()];
    }

    if (grid.kernel == Kernel::amax) {
      return visit_wide(piece.element,
                        [&](auto wide) { store_amax<decltype(wide)>(piece, span, buffer, amax); });
    }
    visit_wide(piece.element, [&](auto wide) {
      (kMayBeStochastic && piece.stochastic)
          ? encode_span<decltype(wide), kMayBeStochastic, kMayBePacked>(piece, span, buffer, amax,
                                                                        grid.frame)
          : encode_span<decltype(wide), false, kMayBePacked>(piece, span, buffer, amax, grid.frame);
    });
    const int bits = kMayBePacked ? job.wire_bits : 8;
    // Under a NaN scale, the zeros behind a row's end do not encode to zero.
    if (const int used = span.count() * bits % 8; used != 0)
      buffer.byte(span.code_bytes(bits) - 1) &= static_cast<std::byte>((1 << used) - 1);
    warp_store<kSpanPackets / 2>(span.codes(bits), span.code_bytes(bits),
                                 bits == 8 ? kSector : kPacket);
  }
}

__device__ unsigned long long launches = 0;

__global__ void next_rng_offset(std::uint64_t* offset) {
  *offset = (atomicAdd(&launches, 1) + 1) * 0x9E3779B97F4A7C15U;
}

}  // namespace

const void* pack_kernel(bool stochastic, bool packed) {
  if (stochastic) return reinterpret_cast<const void*>(&pack<true, true, Grid>);
  return reinterpret_cast<const void*>(packed ? &pack<false, true, Grid>
                                              : &pack<false, false, Grid>);
}

const void* small_pack_kernel() {
  return reinterpret_cast<const void*>(&pack<false, false, SmallGrid>);
}

const void* rng_offset_kernel() { return reinterpret_cast<const void*>(&next_rng_offset); }

}  // namespace fp8comm::detail::cuda
