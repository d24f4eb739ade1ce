#pragma once

#include <cstdint>
#include <limits>

#include "fp8comm/dtype.hpp"

namespace fp8comm {

/// One element of an 8-bit float. It has no arithmetic, and no conversion: a value means little
/// without its scale, which quantize() and dequantize() apply.
template <DType kDType>
struct Float8 {
  static constexpr DType dtype = kDType;

  std::uint8_t bits;
};

using Float8E4M3FN = Float8<DType::e4m3fn>;
using Float8E5M2 = Float8<DType::e5m2>;
using Float8E4M3FNUZ = Float8<DType::e4m3fnuz>;
using Float8E5M2FNUZ = Float8<DType::e5m2fnuz>;
using Float8E8M0FNU = Float8<DType::e8m0fnu>;

namespace detail {

/// What the rest of a format's limits follow from.
struct Float8Facts {
  int mantissa_bits;
  int bias;
  int min_exponent10;
  int max_exponent10;
  std::uint8_t max;
  std::uint8_t nan;
  std::uint8_t infinity = 0;  ///< Zero where there is none.
};

/// Not a constant, and so an error, for a dtype that is no 8-bit float.
consteval Float8Facts facts_of(DType dtype) {
  if (dtype == DType::e4m3fn) return {3, 7, -1, 2, 0x7E, 0x7F};
  if (dtype == DType::e5m2) return {2, 15, -4, 4, 0x7B, 0x7F, 0x7C};
  if (dtype == DType::e4m3fnuz) return {3, 8, -2, 2, 0x7F, 0x80};
  if (dtype == DType::e5m2fnuz) return {2, 16, -4, 4, 0x7F, 0x80};
  if (dtype == DType::e8m0fnu) return {0, 127, -38, 38, 0xFE, 0xFF};
  throw "Float8 takes e4m3fn, e5m2, e4m3fnuz, e5m2fnuz or e8m0fnu";
}

}  // namespace detail
}  // namespace fp8comm

template <fp8comm::DType kDType>
// NOLINTNEXTLINE(bugprone-std-namespace-modification): a specialization for our own type.
class std::numeric_limits<fp8comm::Float8<kDType>> {
  using T = fp8comm::Float8<kDType>;

  static constexpr fp8comm::detail::Float8Facts kFacts = fp8comm::detail::facts_of(kDType);
  /// e8m0 has no sign, no zero and no subnormals.
  static constexpr bool kExponentOnly = kFacts.mantissa_bits == 0;

  static constexpr T from_bits(int bits) { return {static_cast<std::uint8_t>(bits)}; }
  static constexpr T two_to_the(int power) {
    return from_bits((kFacts.bias + power) << kFacts.mantissa_bits);
  }

 public:
  static constexpr bool is_specialized = true;
  static constexpr bool is_signed = !kExponentOnly;
  static constexpr bool is_integer = false;
  static constexpr bool is_exact = false;
  static constexpr bool is_iec559 = false;
  static constexpr bool is_bounded = true;
  static constexpr bool is_modulo = false;
  static constexpr bool has_infinity = kFacts.infinity != 0;
  static constexpr bool has_quiet_NaN = true;
  static constexpr bool has_signaling_NaN = has_infinity;
#if __cplusplus <= 202002L  // Deprecated from C++23 on.
  static constexpr float_denorm_style has_denorm = kExponentOnly ? denorm_absent : denorm_present;
  static constexpr bool has_denorm_loss = false;
#endif
  static constexpr bool traps = false;
  static constexpr bool tinyness_before = false;
  static constexpr float_round_style round_style = round_to_nearest;

  static constexpr int radix = 2;
  static constexpr int digits = kFacts.mantissa_bits + 1;
  static constexpr int digits10 = 0;
  static constexpr int max_digits10 = 2 + digits * 301 / 1000;
  static constexpr int min_exponent = (kExponentOnly ? 1 : 2) - kFacts.bias;
  static constexpr int max_exponent = (kFacts.max >> kFacts.mantissa_bits) - kFacts.bias + 1;
  static constexpr int min_exponent10 = kFacts.min_exponent10;
  static constexpr int max_exponent10 = kFacts.max_exponent10;

  static constexpr T min() noexcept { return two_to_the(min_exponent - 1); }
  static constexpr T max() noexcept { return from_bits(kFacts.max); }
  static constexpr T lowest() noexcept { return is_signed ? from_bits(kFacts.max | 0x80) : min(); }
  static constexpr T denorm_min() noexcept { return kExponentOnly ? min() : from_bits(1); }
  static constexpr T epsilon() noexcept { return two_to_the(1 - digits); }
  static constexpr T round_error() noexcept { return two_to_the(-1); }
  static constexpr T infinity() noexcept { return from_bits(kFacts.infinity); }
  static constexpr T quiet_NaN() noexcept { return from_bits(kFacts.nan); }
  static constexpr T signaling_NaN() noexcept {
    return from_bits(has_signaling_NaN ? kFacts.infinity + 1 : 0);
  }
};
