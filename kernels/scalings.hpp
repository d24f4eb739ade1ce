#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "fp8comm/recipe.hpp"
#include "kernels/host_device.hpp"

// The table of scalings: which elements form a group that shares a scale, and that scale's type.
// Other code asks for these properties, and never for a scaling by name.

namespace fp8comm::detail {

/// The length of a group along an axis that it covers entirely.
constexpr std::int64_t kUnbounded = std::int64_t{1} << 62;
// The longest and the shortest run of neighbours that a bounded group has in one row.
constexpr std::int64_t kBlock = 128;
constexpr std::int64_t kMxBlock = 32;

struct ScalingRow {
  std::string_view name;
  // The shape of a group.
  std::int64_t matrices;
  std::int64_t rows;
  std::int64_t columns;
  DType scale;
};

/// In the order of the enumerators of Scaling.
inline constexpr std::array kScalings = {
    // name, matrices, rows, columns, scale
    ScalingRow{"tensor", kUnbounded, kUnbounded, kUnbounded, DType::f32},
    ScalingRow{"row", 1, 1, kUnbounded, DType::f32},
    ScalingRow{"block", 1, 1, kBlock, DType::f32},
    ScalingRow{"tile", 1, kBlock, kBlock, DType::f32},
    ScalingRow{"mx", 1, 1, kMxBlock, DType::e8m0fnu},
};

static_assert(
    std::ranges::all_of(kScalings,
                        [](const ScalingRow& row) {
                          return (row.columns == kUnbounded ||
                                  (kBlock % row.columns == 0 && row.columns >= kMxBlock)) &&
                                 (row.scale == DType::f32 || row.scale == DType::e8m0fnu);
                        }),
    "plans cut rows at multiples of kBlock, kernels take kMxBlock elements at a time, and "
    "make_scale() and read_scale() know two types of scale");

/// Carries the row of a scaling as a constant.
template <Scaling kScaling>
struct ScalingTag {
  static constexpr ScalingRow kRow = std::get<static_cast<std::size_t>(kScaling)>(kScalings);
};

/// Calls `visit` with a ScalingTag. A missing case does not compile, and neither does a missing
/// row.
FP8COMM_ANY_CALLEE
template <class Visit>
FP8COMM_HOST_DEVICE auto visit_scaling(Scaling scaling, Visit visit) {
  switch (scaling) {
    case Scaling::tensor:
      return visit(ScalingTag<Scaling::tensor>{});
    case Scaling::row:
      return visit(ScalingTag<Scaling::row>{});
    case Scaling::block:
      break;
    case Scaling::tile:
      return visit(ScalingTag<Scaling::tile>{});
    case Scaling::mx:
      return visit(ScalingTag<Scaling::mx>{});
  }
  return visit(ScalingTag<Scaling::block>{});
}

/// A bit for each row that passes `Test`, which is the type of a lambda.
template <class Test>
constexpr unsigned kPassingRows = [] {
  unsigned bits = 0;
  for (std::size_t row = 0; row < kScalings.size(); ++row)
    bits |= Test{}(kScalings[row]) ? 1U << row : 0;
  return bits;
}();

/// Tests a scaling's row. That is done at compile time, so a kernel pays for one comparison.
template <class Test>
FP8COMM_HOST_DEVICE constexpr bool row_passes(Scaling scaling) {
  constexpr unsigned kRows = kPassingRows<Test>;
  constexpr auto kFirst = static_cast<Scaling>(std::countr_zero(kRows));
  if constexpr (std::has_single_bit(kRows))
    return scaling == kFirst;
  else
    return (kRows >> static_cast<int>(scaling) & 1) != 0;
}

/// Whether the whole tensor is one group.
FP8COMM_HOST_DEVICE constexpr bool has_one_group(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.matrices == kUnbounded; };
  return row_passes<decltype(test)>(scaling);
}

/// Whether each whole row is a group.
FP8COMM_HOST_DEVICE constexpr bool has_row_groups(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.rows == 1 && row.columns == kUnbounded; };
  return row_passes<decltype(test)>(scaling);
}

/// Whether a group is a run of a fixed length within one row.
FP8COMM_HOST_DEVICE constexpr bool has_run_groups(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.rows == 1 && row.columns != kUnbounded; };
  return row_passes<decltype(test)>(scaling);
}

/// Whether a group is a rectangle of several rows within one matrix.
FP8COMM_HOST_DEVICE constexpr bool has_tile_groups(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.matrices == 1 && row.rows > 1; };
  return row_passes<decltype(test)>(scaling);
}

/// Whether a scale is one byte that holds an exponent. Otherwise it is an f32.
FP8COMM_HOST_DEVICE constexpr bool has_e8m0_scales(Scaling scaling) {
  const auto test = [](ScalingRow row) { return row.scale == DType::e8m0fnu; };
  return row_passes<decltype(test)>(scaling);
}

/// The bytes of one scale.
FP8COMM_HOST_DEVICE constexpr int scale_width(Scaling scaling) {
  return has_e8m0_scales(scaling) ? 1 : 4;
}

}  // namespace fp8comm::detail
