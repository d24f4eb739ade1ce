#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/dtype.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {

/// Reads as NaN in every type that the sweep uses, scales included.
inline constexpr std::byte kPoison{0xFF};

/// Fills host memory with Gaussian f32, bf16 or f16 values, none of them zero. Each seed has a
/// largest magnitude of its own, so a scale that ignores another rank's data comes out wrong.
void fill_gaussian(std::span<std::byte> target, DType dtype, std::uint64_t seed);

/// The elements of `actual`, which is in `memory`, whose bits are not those of `expected`.
std::uint64_t count_wrong(const Memory& memory, const std::byte* actual,
                          std::span<const std::byte> expected, DType dtype);

/// The two sums of a relative L2 error, which add up over ranks.
struct Squares {
  double error = 0;
  double exact = 0;
};

/// `actual` is in `memory`, and `exact` is on the host.
Squares sum_squares(const Memory& memory, const std::byte* actual, std::span<const std::byte> exact,
                    DType dtype);

}  // namespace fp8comm::perf
