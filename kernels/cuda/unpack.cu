#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/window.cuh"

namespace fp8comm::detail::cuda {
namespace {

/// For any scale. It is rare, and a loop in local memory takes no registers from the common case.
template <class Wide>
__device__ __forceinline__ Values<Wide> decode_each(const Codes& codes, float scale,
                                                    const Piece& piece) {
  const FloatFormat format = format_row(piece.format);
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

/// Codes arrive at the end of the line, where the values that grow from its start reach them last.
template <class Wide>
__device__ __forceinline__ void dequantize(const Job& job, const Span& span, Line line,
                                           const Frame& frame, bool reports) {
  const Piece& piece = job.piece;
  constexpr int kParts = kSpanBytes / sizeof(Values<Wide>);
  constexpr int kCodeChunks = kParts * sizeof(Codes) / kChunk;
  const int count = span.count();
  const Load<kCodeChunks> load(span.codes(), count, job.read_limit);

  // Fetched while the codes are on their way: one f32, or a byte for each part.
  const bool mx = has_e8m0_scales(piece.scaling);
  std::uint32_t scales = 0;
  if (mx) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kMxBlock >= count) continue;
      scales |= static_cast<std::uint32_t>(piece.scales[span.group() + part]) << 8 * part;
    }
  } else if (count > 0) {
    scales = bits_of(read_scale(piece.scales, piece.scaling, span.group()));
  }
  if (header_mismatches(piece, frame, reports)) scales = ~0U;  // NaN either way.
  load.finish();

  const Format format = piece.format;
#pragma unroll 1
  for (int part = 0; part * kMxBlock < count; ++part) {
    const float scale = mx ? mx_decoding_scale(scales >> 8 * part) : float_of(scales);
    const auto block = line.read<Codes>(kSpanBytes / sizeof(Codes) - kParts + part);
    if (!never_saturates<Wide>(scale, format_row(format))) {
      line.write(part, decode_each<Wide>(block, scale, piece));
      continue;
    }
    line.write(part, visit_format(format, [&]<Format kFormat>(FormatTag<kFormat>) {
                 return decode_all<Wide, kFormat>(block, scale);
               }));
  }
}

__device__ __forceinline__ void copy(const Job& job, const Span& span, Line line,
                                     const Frame& frame, bool reports) {
  const Load<kSpanChunks> load(span.codes(), span.count(), job.read_limit);
  const bool mismatch = header_mismatches(job.piece, frame, reports);
  load.finish();
  for (int i = 0; mismatch && i < kSpanChunks; ++i) line[i] = {~0U, ~0U, ~0U, ~0U};
}

/// The block's job, narrowed to the one sender that its task is of.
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

template <class AnyGrid>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    unpack(const __grid_constant__ AnyGrid grid) {
  const Job& job = fetch_senders_job(grid);
  const Piece& piece = job.piece;
  const Span span(job, 0);
  const bool reports = blockIdx.x == job.first_task && threadIdx.x == 0;
  const Line line(threadIdx.x);
  if (piece.element == Element::byte) {
    copy(job, span, line, grid.frame, reports);
  } else {
    visit_wide(piece.element, [&](auto wide) {
      dequantize<decltype(wide)>(job, span, line, grid.frame, reports);
    });
  }
  store<kSpanChunks>(span.strided(), span.bytes());
}

}  // namespace

const void* unpack_kernel() { return reinterpret_cast<const void*>(&unpack<Grid>); }

const void* small_unpack_kernel() { return reinterpret_cast<const void*>(&unpack<SmallGrid>); }

}  // namespace fp8comm::detail::cuda
