#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/window.cuh"

namespace fp8comm::detail::cuda {
namespace {

template <class Wide, bool kE5m2>
__device__ __forceinline__ Values<Wide> decode_part(const Codes& codes, float scale) {
  return never_saturates<Wide>(scale, fp8_format(kE5m2))
             ? decode_all<Wide, kE5m2, false>(codes, scale)
             : decode_all<Wide, kE5m2, true>(codes, scale);
}

/// Codes arrive at the end of the line, where the values that grow from its start reach them last.
template <class Wide>
__device__ __forceinline__ void dequantize(const Piece& piece, const Span& span, uint4* line,
                                           const Frame& frame, bool reports) {
  constexpr int kParts = kSpanBytes / sizeof(Values<Wide>);
  constexpr int kCodeChunks = kParts * sizeof(Codes) / kChunk;
  uint4* codes = line + kSpanChunks - kCodeChunks;
  start_load<kCodeChunks>(codes, span.codes, span.count);

  // Fetched while the codes are on their way: one f32, or a byte for each part.
  const bool mx = piece.scaling == Scaling::mx;
  std::uint32_t scales = 0;
  if (mx) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part * kMxBlock >= span.count) continue;
      scales |= static_cast<std::uint32_t>(piece.scales[span.group + part]) << 8 * part;
    }
  } else if (span.count > 0) {
    scales = bits_of(read_scale(piece, span.group));
  }
  if (is_foreign(piece, frame, reports)) scales = ~0U;  // NaN either way.
  finish_load<kCodeChunks>(codes, span.codes);

  const bool e5m2 = piece.e5m2;
#pragma unroll 1
  for (int part = 0; part * kMxBlock < span.count; ++part) {
    const float scale = mx ? mx_decoding_scale(scales >> 8 * part) : float_of(scales);
    const auto block = read<Codes>(codes, part);
    write(line, part,
          e5m2 ? decode_part<Wide, true>(block, scale) : decode_part<Wide, false>(block, scale));
  }
}

__device__ __forceinline__ void copy(const Piece& piece, const Span& span, uint4* line,
                                     const Frame& frame, bool reports) {
  start_load<kSpanChunks>(line, span.codes, span.count);
  const bool foreign = is_foreign(piece, frame, reports);
  finish_load<kSpanChunks>(line, span.codes);
  for (int i = 0; foreign && i < kSpanChunks; ++i) line[i] = {~0U, ~0U, ~0U, ~0U};
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    unpack(const __grid_constant__ Grid grid) {
  __shared__ Shared shared;
  const Piece& piece = fetch_piece(grid, shared);
  const Span span(piece, Tasks(Kernel::unpack, piece), 0);
  const bool reports = blockIdx.x == piece.first_task && threadIdx.x == 0;
  uint4* line = shared.lines + threadIdx.x * kLineChunks;
  if (piece.element == Element::byte) {
    copy(piece, span, line, grid.frame, reports);
  } else {
    visit_wide(piece.element, [&](auto wide) {
      dequantize<decltype(wide)>(piece, span, line, grid.frame, reports);
    });
  }
  store<kSpanChunks>(line, span.strided, span.count * width_of(piece.element));
}

}  // namespace

const void* unpack_kernel() { return reinterpret_cast<const void*>(&unpack); }

}  // namespace fp8comm::detail::cuda
