#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/warp_copy.cuh"

namespace fp8comm::detail::cuda {
namespace {

/// Decodes with a scale at which values may saturate. That is rare, and a loop in local memory
/// takes no registers from the common case.
template <class Wide, bool kMayBePacked>
__device__ __forceinline__ Values<Wide> decode_each(const Codes& codes, float scale,
                                                    const Piece& piece) {
  const FloatFormat format = format_row<kMayBePacked>(piece.format);
  Codes copy = codes;
  Values<Wide> values;
#pragma unroll 1
  for (int pair = 0; pair < kMxBlock / 2; ++pair) {
    const std::uint32_t both = copy.word[pair / 2] >> (pair % 2 * 16);
    const auto decoded = [&](std::uint32_t code) {
      return decode<Wide>(widen(code & 0xFF, format), scale, format, piece.tolerance());
    };
    set_pair<Wide>(values, pair, {decoded(both), decoded(both >> 8)});
  }
  return values;
}

/// Spreads `count` packed codes that start at the packet numbered `origin`. It goes backwards, so
/// that none is overwritten before it is read.
template <int kBits>
__device__ __forceinline__ void spread_span(SpanBuffer buffer, int origin, int count) {
#pragma unroll 1
  for (int run = ceil_div(count, kPackedRun) - 1; run >= 0; --run) {
    const auto packed = buffer.read<Words<kPackedRun * kBits / 8>>(run, origin);
    buffer.write(origin * kPacket / kPackedRun + run, spread_codes<kBits, kPackedRun>(packed));
  }
}

/// The codes are loaded into the end of the buffer, and the values are written from its start, so
/// that no code is overwritten before it is read.
template <class Wide, bool kMayBePacked>
__device__ __forceinline__ void dequantize(const Job& job, const Span& span, SpanBuffer buffer,
                                           const Frame& frame, bool reports) {
  const Piece& piece = job.piece;
  constexpr int kBatches = kSpanBytes / sizeof(Values<Wide>);
  constexpr int kCodePackets = kBatches * sizeof(Codes) / kPacket;
  const int count = span.count();
  const int bits = kMayBePacked ? job.wire_bits : 8;
  const WarpLoad<kCodePackets> load(span.codes(bits), span.code_bytes(bits), job.read_limit);

  // The scales are fetched while the codes are on their way: one f32, or a byte for each batch.
  const bool e8m0 = scale_width(piece.scaling) == 1;
  std::uint32_t scales = 0;
  if (e8m0) {
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (batch * kMxBlock >= count) continue;
      scales |= static_cast<std::uint32_t>(piece.scales[span.group() + batch]) << 8 * batch;
    }
  } else if (count > 0) {
    scales = bits_of(read_scale(piece.scales, piece.scaling, span.group()));
  }
  // That is NaN in both types of scale.
  if (header_mismatches(piece, frame, reports)) scales = ~0U;
  load.finish();

  const Format format = piece.format;
  visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
    if constexpr (is_packed(kFormat))
      spread_span<format_row(kFormat).bits>(buffer, kSpanPackets - kCodePackets, count);
  });
#pragma unroll 1
  for (int batch = 0; batch * kMxBlock < count; ++batch) {
    const float scale = e8m0 ? mx_decoding_scale(scales >> 8 * batch) : float_of(scales);
    const auto block = buffer.read<Codes>(kSpanBytes / sizeof(Codes) - kBatches + batch);
    if (!never_saturates<Wide>(scale, format_row<kMayBePacked>(format))) {
      buffer.write(batch, decode_each<Wide, kMayBePacked>(block, scale, piece));
      continue;
    }
    buffer.write(batch, visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
                   return decode_all<Wide, kFormat>(block, scale);
                 }));
  }
}

__device__ __forceinline__ void copy(const Job& job, const Span& span, SpanBuffer buffer,
                                     const Frame& frame, bool reports) {
  const WarpLoad<kSpanPackets> load(span.codes(8), span.count(), job.read_limit);
  const bool mismatch = header_mismatches(job.piece, frame, reports);
  load.finish();
  for (int i = 0; mismatch && i < kSpanPackets; ++i) buffer[i] = {~0U, ~0U, ~0U, ~0U};
}

/// The block's job, moved on to the one sender that its task belongs to.
template <class AnyGrid>
__device__ __forceinline__ const Job& fetch_senders_job(const AnyGrid& grid) {
  Job& job = fetch_job(grid.jobs);
  if (job.piece.senders == 1) return job;
  if (threadIdx.x == 0) {
    const std::uint32_t before = (blockIdx.x - job.first_task) / job.sender_tasks;
    job.first_task += before * job.sender_tasks;
    job.read_limit += before * job.piece.message_step;
    job.piece.advance(before);
  }
  __syncthreads();
  return job;
}

template <bool kMayBePacked, class AnyGrid>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    unpack(const __grid_constant__ AnyGrid grid) {
  const Job& job = fetch_senders_job(grid);
  const Piece& piece = job.piece;
  const Span span(job, 0);
  const bool reports = blockIdx.x == job.first_task && threadIdx.x == 0;
  const SpanBuffer buffer(threadIdx.x);
  if (piece.element == Element::byte) {
    copy(job, span, buffer, grid.frame, reports);
  } else {
    visit_wide(piece.element, [&](auto wide) {
      dequantize<decltype(wide), kMayBePacked>(job, span, buffer, grid.frame, reports);
    });
  }
  warp_store<kSpanPackets>(span.strided(), span.bytes());
}

}  // namespace

const void* unpack_kernel(bool packed) {
  return reinterpret_cast<const void*>(packed ? &unpack<true, Grid> : &unpack<false, Grid>);
}

const void* small_unpack_kernel() {
  return reinterpret_cast<const void*>(&unpack<false, SmallGrid>);
}

}  // namespace fp8comm::detail::cuda
