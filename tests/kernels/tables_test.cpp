#include <gtest/gtest.h>

#include <cmath>

#include "kernels/layout.hpp"
#include "kernels/numerics.hpp"
#include "kernels/packing.hpp"
#include "src/runtime/names.hpp"

// These go through whole tables, so that they check a new row too.

namespace fp8comm::test {
namespace {

TEST(LocalTables, EachFormatAgreesWithItsRow) {
  for (std::size_t i = 0; i < detail::kFormats.size(); ++i) {
    const auto format = static_cast<detail::Format>(i);
    const detail::FloatFormat row = detail::format_row(format);
    SCOPED_TRACE(name(row.dtype));
    EXPECT_EQ(detail::find_format(row.dtype), format);
    EXPECT_EQ(row.bits, 1 + row.exponent + row.mantissa);
    EXPECT_EQ(detail::widen(row.largest_code, row), row.largest);
    EXPECT_EQ(detail::storage_bytes(row.dtype, Shape{8001}), 1000 * row.bits + 1);
    for (std::uint32_t code = 0; code < 1U << row.bits; ++code) {
      const float value = detail::widen(code, row);
      if (std::isfinite(value)) {
        EXPECT_EQ(detail::to_code(value, row), code);
      }
    }
  }
}

TEST(LocalTables, EachScalingHasItsNameAndOneKindOfGroup) {
  for (std::size_t i = 0; i < detail::kScalings.size(); ++i) {
    const auto scaling = static_cast<Scaling>(i);
    const detail::ScalingRow& row = detail::kScalings[i];
    SCOPED_TRACE(row.name);
    EXPECT_EQ(detail::parse_scaling(row.name), scaling);
    EXPECT_EQ(detail::group_extent(scaling),
              (detail::Index{row.matrices, row.matrices, row.rows, row.columns}));
    EXPECT_EQ(detail::scale_width(scaling), size_of(row.scale));
    EXPECT_EQ(detail::has_one_group(scaling) + detail::has_row_groups(scaling) +
                  detail::has_run_groups(scaling) + detail::has_tile_groups(scaling),
              1);
  }
}

}  // namespace
}  // namespace fp8comm::test
