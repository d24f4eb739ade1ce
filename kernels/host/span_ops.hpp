#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/piece.hpp"

namespace fp8comm::detail::host {

/// What one inner loop takes: `count` neighbouring elements of one row, and their codes. They form
/// scale groups of `group` elements, of which the last may be short.
struct Span {
  std::byte* wide;
  std::uint8_t* codes;
  std::int64_t count;
  std::int64_t group;
  Format format;
  std::int64_t ahead;  ///< How many elements ahead to prefetch.
  bool stochastic;
  std::uint64_t rng_offset;           ///< The first element's random counter.
  float tolerance = kAlwaysSaturate;  ///< For decode().

  /// The shift from an element's number to its group's.
  [[nodiscard]] int group_shift() const {
    return std::countr_zero(static_cast<std::uint64_t>(group));
  }
  [[nodiscard]] std::int64_t groups() const { return (count + group - 1) >> group_shift(); }
};

/// The inner loops for one wide type and one instruction set. `amax` and `scales` have an entry for
/// each group of the span.
struct SpanOps {
  /// Raises each entry to its group's largest magnitude.
  void (*measure)(const Span& span, std::uint32_t* amax);
  /// Calls make_scale() for `count` groups, from the one numbered `first` on.
  void (*scale)(const Piece& piece, const std::uint32_t* amax, std::int64_t first,
                std::int64_t count, float* scales);
  // These two take one code a byte, whatever the format.
  void (*encode_spread)(const Span& span, const float* scales, bool checked);
  void (*decode_spread)(const Span& span, const float* scales);
  std::size_t width;  ///< The bytes of a wide element.

  /// Pass `checked` if the scales do not come from these values, which may then be too large or not
  /// finite.
  void encode(const Span& span, const float* scales, bool checked) const;
  void decode(const Span& span, const float* scales) const;
};

bool has_avx2();
SpanOps avx2_ops(Element element);

/// The best that this processor runs, unless FP8COMM_HOST_ISA says otherwise.
SpanOps span_ops_for(Element element);

}  // namespace fp8comm::detail::host
