#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/tensor.hpp"
#include "perf/sweep/job.hpp"
#include "perf/sweep/memory.hpp"

// In all of these `actual` is in `memory`, and what it is compared with is on the host.

namespace fp8comm::perf {

/// The elements whose bits are not those of `expected`.
std::uint64_t count_wrong(const Memory& memory, const std::byte* actual,
                          std::span<const std::byte> expected, DType dtype);

/// The most that one rounding moves a value x: relative × |x| + absolute.
struct Rounding {
  double relative = 0;
  double absolute = 0;

  /// To nearest, with no scale.
  static Rounding to(DType dtype);
  /// In a scale group with no magnitude above `largest`.
  static Rounding by(const Recipe& recipe, double largest);
};

/// How far a result may lie from the exact one, built up from its roundings in their order.
struct Tolerance {
  double of_terms = 0;  ///< A share of the sum of the terms' magnitudes.
  double of_result = 0;
  double absolute = 0;

  /// Rounds the terms, or partial sums of which no two share a term: at most `count` values.
  void round_terms(const Rounding& rounding, int count);
  void round_result(const Rounding& rounding);

  /// Of a value that is quantized once, and decoded to `dtype`.
  static Tolerance of_round_trip(const Recipe& recipe, DType dtype);
};

/// The elements that are NaN, or beyond the tolerance. `magnitudes` holds each one's sum of its
/// terms' magnitudes, or is null where there is one term.
std::uint64_t count_beyond(const Memory& memory, const std::byte* actual, DType dtype,
                           const ConstTensor& exact, const float* magnitudes,
                           const Tolerance& tolerance);

/// Collective. Whether this rank's bytes are not those of rank `other`.
bool differs_from(int other, const Job& job, const Memory& memory,
                  std::span<const std::byte> actual);

/// The two sums of a relative L2 error, which add up over ranks.
struct Squares {
  double error = 0;
  double exact = 0;
};

Squares sum_squares(const Memory& memory, const std::byte* actual, DType dtype,
                    const ConstTensor& exact);

}  // namespace fp8comm::perf
