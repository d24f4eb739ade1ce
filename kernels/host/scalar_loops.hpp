#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/host/span_ops.hpp"

// The inner loops, one element at a time. The portable kernels consist of them, and the AVX2
// kernels leave tails and rare cases to them.

namespace fp8comm::detail::host {

template <class Wide>
std::uint32_t measure_scalars(const typename Wide::Storage* wide, std::int64_t count) {
  std::uint32_t amax = 0;
  for (std::int64_t i = 0; i < count; ++i) amax = std::max(amax, magnitude_of(Wide::load(wide[i])));
  return amax;
}

/// The loop is compiled for each scaling and format, which lets the compiler vectorize it.
inline void scale_scalars(const Piece& piece, const std::uint32_t* amax, std::int64_t first,
                          std::int64_t count, float* scales) {
  visit_scaling(piece.scaling, [&]<Scaling kScaling>(ScalingTag<kScaling>) {
    visit_format(piece.format, [&]<Format kFormat>(FormatTag<kFormat>) __attribute__((flatten)) {
      const Piece fixed{.scales = piece.scales,
                        .scaling = kScaling,
                        .format = kFormat,
                        .pow2 = piece.pow2,
                        .headroom = piece.headroom,
                        .restored = piece.restored};
      for (std::int64_t i = 0; i < count; ++i)
        scales[i] = make_scale(fixed, amax[i], first + i, true);
    });
  });
}

template <class Wide>
void encode_scalars(const Span span, const float* scales, std::int64_t begin, std::int64_t end) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  const FloatFormat format = format_row(span.format);
  const int shift = span.group_shift();
  for (std::int64_t i = begin; i < end; ++i) {
    const float value = Wide::load(wide[i]);
    const float scaled = value * scales[i >> shift];
    span.codes[i] =
        magnitude_of(value) >= kInfBits
            ? nan_code(format)
            : to_code(span.stochastic ? round_stochastically(scaled, span.rng_offset + i, format)
                                      : scaled,
                      format);
  }
}

template <class Wide>
void decode_scalars(const Span span, const float* scales, std::int64_t begin, std::int64_t end) {
  auto* wide = reinterpret_cast<typename Wide::Storage*>(span.wide);
  const FloatFormat format = format_row(span.format);
  const int shift = span.group_shift();
  for (std::int64_t i = begin; i < end; ++i) {
    const float code = widen(span.codes[i], format);
    const float scale = scales[i >> shift];
    wide[i] = Wide::store(decode<Wide>(code, scale, format, span.tolerance));
  }
}

}  // namespace fp8comm::detail::host
