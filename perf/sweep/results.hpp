#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "perf/sweep/collective.hpp"

namespace fp8comm::perf {

struct Speed {
  double microseconds = 0;
  // In GB/s of unquantized bytes.
  double algbw = 0;
  double busbw = 0;
};

/// One placement at one point.
struct Comparison {
  Speed fp8;
  Speed baseline;
  /// Elements, over all ranks. Unset if nothing was checked.
  std::optional<std::uint64_t> wrong;

  [[nodiscard]] double speedup() const { return baseline.microseconds / fp8.microseconds; }
};

struct Row {
  Point point;
  Comparison out_of_place;
  std::optional<Comparison> in_place;
  // Of one call, over all ranks.
  std::uint64_t wire_bytes = 0;
  std::uint64_t baseline_wire_bytes = 0;
  /// Relative, in the L2 norm.
  std::optional<double> error;

  [[nodiscard]] std::optional<double> wire_share() const;
};

/// Unset if nothing was checked.
std::optional<std::uint64_t> total_wrong(std::span<const Row> rows);

double average_busbw(std::span<const Row> rows);

/// The size from which FP8 is the faster, out of place, at every size of `dtype` that was swept.
std::optional<std::size_t> pays_from(std::span<const Row> rows, DType dtype);

}  // namespace fp8comm::perf
