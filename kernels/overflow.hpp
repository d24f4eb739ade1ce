#pragma once

#include <cmath>

#include "kernels/sum.hpp"

// Decides whether a sum really overflows, for host and device alike. The kernels add in f32, and
// come here only for an element whose total is NaN or beyond the range of its output.

namespace fp8comm::detail {

FP8COMM_HOST_DEVICE bool is_out_of_range(const TermLayout& sum, float total) {
  return !(std::fabs(total) <= sum.largest);
}

/// A value, and the most by which rounding can have moved it.
struct Estimate {
  double value = 0;
  double error = 0;
};

/// Element `at` of an array of a wide type.
FP8COMM_HOST_DEVICE double wide_at(Element element, const std::byte* values, std::int64_t at) {
  float value = 0;
  visit_wide(element, [&](auto wide) {
    using Wide = decltype(wide);
    value = Wide::load(reinterpret_cast<const typename Wide::Storage*>(values)[at]);
  });
  return value;
}

/// Element `at` of a term, which lies in scale group `group`.
FP8COMM_HOST_DEVICE Estimate term_at(const TermLayout& sum, const Piece& result, const Term& term,
                                     std::int64_t at, std::int64_t group) {
  const std::byte* base = sum.base_of(term);
  if (base == nullptr || !result.has_scales())
    return {wide_at(sum.wide_type_of(term), sum.wide_values_of(term), at) * term.headroom_factor()};
  const FloatFormat format = format_row(result.format);
  const std::int64_t columns = result.extent[kColumnAxis];
  const std::byte* row = base + sum.codes + at / columns * row_bytes(format.bits, columns);
  const float code = widen(code_at(row, format.bits, at % columns), format);
  const double scale =
      double{read_scale(base + sum.scales, result.scaling, group)} * term.headroom_factor();
  return {code * scale, rounding_steps(result.stochastic) * step_at(code, format) * scale};
}

/// A bound on how far the roundings within another node have moved that node's sum, as a fraction
/// of the magnitudes that it added.
FP8COMM_HOST_DEVICE double error_within_node(const Piece& result) {
  constexpr double kOfF32Additions = 0x1p-16;
  if (!result.has_scales()) return kOfF32Additions;
  const double relative = rounding_steps(result.stochastic) * step_at(1, format_row(result.format));
  return relative / (1 - relative);
}

/// Adds element `at` again in f64, whose partial sums cannot overflow. If the rounding of the terms
/// can explain why the result is out of range, it saturates, and otherwise it overflows. `total` is
/// the f32 sum, which is returned where a term is not finite.
FP8COMM_HOST_DEVICE float resolve_overflow(const TermLayout& sum, const Piece& result,
                                           const Terms& terms, std::int64_t at, float total) {
  const std::int64_t columns = result.extent[kColumnAxis];
  Index place = row_start(result.extent, at / columns);
  place[kColumnAxis] = at % columns;
  const std::int64_t group = dot(group_at(place, result.scaling),
                                 dense_strides(group_counts(result.extent, result.scaling)));
  Estimate whole;
  double node_sums = 0;
  bool two_levels = false;
  for (const Term& term : terms.list) {
    const Estimate part = term_at(sum, result, term, at, group);
    if (!std::isfinite(part.value)) return total;
    whole.value += part.value;
    whole.error += part.error;
    if (term.forwarded) node_sums += std::fabs(part.value) + part.error;
    two_levels |= term.forwarded;
  }
  const double divisor = terms.divisor * result.headroom_factor();
  const double largest = sum.largest;
  // Terms that cancelled within another node cannot be seen here, but their rounding errors remain.
  // They are assumed to be as large as the output's whole range, which covers every average.
  if (two_levels)
    whole.error += error_within_node(result) * (node_sums + largest * std::fabs(divisor));
  double value = whole.value / divisor;
  if (terms.accumulates) value += wide_at(result.element, result.strided, at);
  if (!std::isfinite(value)) return total;

  const double size = std::fabs(value);
  const double least = size - whole.error / std::fabs(divisor);
  const double overflow = sum.overflow_mark != 0 ? sum.overflow_mark : least;
  const double settled = least > largest ? overflow : size < largest ? size : largest;
  return static_cast<float>(value < 0 ? -settled : settled);
}

}  // namespace fp8comm::detail
