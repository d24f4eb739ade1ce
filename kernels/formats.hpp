#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "fp8comm/dtype.hpp"
#include "kernels/host_device.hpp"

// The table of formats: the narrow floats that a recipe can quantize to. A value in one of them is
// called a code. Every size, limit and rounding rule of a code follows from its row.

namespace fp8comm::detail {

/// Which codes of a format are not finite.
enum class NanRule : std::uint8_t {
  all_ones,       ///< NaN has all exponent and mantissa bits set. There is no Inf.
  ieee,           ///< The highest exponent is reserved for Inf and NaN.
  negative_zero,  ///< NaN takes the code of -0, and the bias is one higher. There is no Inf.
  none,           ///< Every code is finite. Only a group's scale can be NaN.
};

/// How many of the highest positive codes a rule takes away from the finite values.
constexpr std::uint32_t reserved_codes(NanRule rule, int mantissa) {
  switch (rule) {
    case NanRule::all_ones:
      return 1;
    case NanRule::ieee:
      return 1U << mantissa;
    case NanRule::negative_zero:
    case NanRule::none:
      break;
  }
  return 0;
}

/// A group whose largest magnitude is below this is scaled as if it were this.
constexpr double kAmaxFloor = 1e-12;

/// A signed binary float of up to 16 bits.
struct FloatFormat {
  constexpr FloatFormat(DType dtype, int bits, int exponent, int mantissa, float largest,
                        NanRule nan)
      : dtype(dtype),
        bits(bits),
        exponent(exponent),
        mantissa(mantissa),
        largest(largest),
        nan(nan) {}

  DType dtype;
  int bits;
  int exponent;  ///< A count of bits, as is `mantissa`.
  int mantissa;
  float largest;  ///< The largest finite value.
  NanRule nan;

  // The rest is derived. It is stored so that no kernel computes it.
  int bias = (1 << (exponent - 1)) - (nan == NanRule::negative_zero ? 0 : 1);
  bool has_inf = nan == NanRule::ieee;
  std::uint32_t magnitude_mask = (1U << (bits - 1)) - 1;
  std::uint32_t largest_code = magnitude_mask - reserved_codes(nan, mantissa);
  float inverse_largest = 1 / largest;
  float scale_at_floor = static_cast<float>(largest / kAmaxFloor);
};

/// Names a row of kFormats.
enum class Format : std::uint8_t { e4m3, e5m2, e2m5, e2m3, e2m1 };

inline constexpr std::array kFormats = {
    // dtype, bits, exponent, mantissa, largest, NaN rule
    FloatFormat{DType::e4m3fn, 8, 4, 3, 448.0F, NanRule::all_ones},
    FloatFormat{DType::e5m2, 8, 5, 2, 57344.0F, NanRule::ieee},
    FloatFormat{DType::e2m5, 8, 2, 5, 7.875F, NanRule::none},
    FloatFormat{DType::e2m3, 6, 2, 3, 7.5F, NanRule::none},
    FloatFormat{DType::e2m1, 4, 2, 1, 6.0F, NanRule::none},
};

template <Format kFormat>
struct FormatTag {};

/// Calls `visit` with a FormatTag, which makes the format a constant. A missing case does not
/// compile, and neither does a missing row.
///
/// A CUDA kernel that is never given a format of under 8 bits clears `kMayBePacked`, here and
/// wherever else it is taken. Code for those formats would cost it registers.
FP8COMM_ANY_CALLEE
template <bool kMayBePacked = true, class Visit>
FP8COMM_HOST_DEVICE constexpr auto visit_format(Format format, Visit visit) {
  switch (format) {
    case Format::e4m3:
      return visit(FormatTag<Format::e4m3>{});
    case Format::e2m5:
      return visit(FormatTag<Format::e2m5>{});
    case Format::e2m3:
      if constexpr (kMayBePacked) return visit(FormatTag<Format::e2m3>{});
      break;
    case Format::e2m1:
      if constexpr (kMayBePacked) return visit(FormatTag<Format::e2m1>{});
      break;
    case Format::e5m2:
      break;
  }
  return visit(FormatTag<Format::e5m2>{});
}

/// A format's row. Device code cannot index the table, so this selects among constants.
template <bool kMayBePacked = true>
FP8COMM_HOST_DEVICE constexpr FloatFormat format_row(Format format) {
  return visit_format<kMayBePacked>(format, []<Format kFormat>(FormatTag<kFormat>) {
    constexpr FloatFormat kRow = std::get<static_cast<std::size_t>(kFormat)>(kFormats);
    return kRow;
  });
}

/// The format whose codes have this dtype, if there is one.
constexpr std::optional<Format> find_format(DType dtype) {
  for (std::size_t row = 0; row < kFormats.size(); ++row) {
    if (kFormats[row].dtype == dtype) return static_cast<Format>(row);
  }
  return std::nullopt;
}

// Floats that the kernels read and write, but that no recipe quantizes to.

FP8COMM_HOST_DEVICE constexpr FloatFormat f16_format() {
  constexpr FloatFormat kRow{DType::f16, 16, 5, 10, 65504.0F, NanRule::ieee};
  return kRow;
}

FP8COMM_HOST_DEVICE constexpr FloatFormat fnuz_format(DType dtype) {
  constexpr FloatFormat kE4m3{DType::e4m3fnuz, 8, 4, 3, 240.0F, NanRule::negative_zero};
  constexpr FloatFormat kE5m2{DType::e5m2fnuz, 8, 5, 2, 57344.0F, NanRule::negative_zero};
  return dtype == kE5m2.dtype ? kE5m2 : kE4m3;
}

}  // namespace fp8comm::detail
