#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/formats.hpp"

// The scalar definition of every bit that a cast writes, for host and device alike. The vector code
// and the hardware conversions must give the same bits, and are tested against the same oracle.

namespace fp8comm::detail {

constexpr std::uint32_t kSignBit = 0x80000000U;
constexpr std::uint32_t kInfBits = 0x7F800000U;
/// What a GPU's arithmetic returns for every NaN. Its upper half is a NaN in bf16 and f16.
constexpr std::uint32_t kNanBits = 0x7FFFFFFFU;

constexpr std::uint8_t kNanExponent = 0xFF;

FP8COMM_HOST_DEVICE std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FP8COMM_HOST_DEVICE float float_of(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FP8COMM_HOST_DEVICE float power_of_two(std::uint32_t exponent) {
  return float_of((127 + exponent) << 23);
}

/// The bits of the absolute value. They compare as integers, with NaN above Inf, so that no maximum
/// can drop a NaN.
FP8COMM_HOST_DEVICE std::uint32_t magnitude_of(float value) { return bits_of(value) & ~kSignBit; }

/// Replaces every NaN by one, so that host and GPU store the same bits.
FP8COMM_HOST_DEVICE std::uint32_t canonical_nan(std::uint32_t magnitude) {
  return magnitude > kInfBits ? kNanBits : magnitude;
}

/// Rounds a finite magnitude to the nearest code, with ties to even. The magnitude must not round
/// to more than format.largest.
FP8COMM_HOST_DEVICE std::uint32_t narrow(std::uint32_t magnitude, FloatFormat format) {
  // The anchor is a power of two whose last mantissa bit is worth one step of the format. Adding it
  // rounds the magnitude, and leaves the count of steps in the sum's low bits.
  const std::uint32_t lowest = 128 - format.bias;
  const std::uint32_t exponent = (magnitude >> 23) < lowest ? lowest : magnitude >> 23;
  const std::uint32_t anchor = (exponent + 23 - format.mantissa) << 23;
  const std::uint32_t steps = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
  return ((exponent - lowest) << format.mantissa) + steps;
}

/// The exact value of a code.
FP8COMM_HOST_DEVICE float widen(std::uint32_t code, FloatFormat format) {
  const std::uint32_t sign = (code >> (format.bits - 1)) << 31;
  const std::uint32_t rest = code & format.magnitude_mask;
  if (rest > format.largest_code) {
    return float_of(format.has_inf && rest == format.largest_code + 1 ? sign | kInfBits : kNanBits);
  }
  // Moved into an f32, the code's fields give its value but for the difference of the biases.
  return float_of(sign | rest << (23 - format.mantissa)) * float_of((254 - format.bias) << 23);
}

// The wide types, which are what a cast reads and what decoding writes. store() rounds to nearest
// even, and overflows to Inf.

struct F32 {
  using Storage = float;
  static constexpr float kLargest = 0x1.FFFFFEp127F;
  static FP8COMM_HOST_DEVICE float load(Storage value) { return value; }
  static FP8COMM_HOST_DEVICE Storage store(float value) {
    return magnitude_of(value) > kInfBits ? float_of(kNanBits) : value;
  }
};

struct BF16 {
  using Storage = std::uint16_t;
  static constexpr float kLargest = 0x1.FEp127F;
  static FP8COMM_HOST_DEVICE float load(Storage value) {
    return float_of(std::uint32_t{value} << 16);
  }
  static FP8COMM_HOST_DEVICE Storage store(float value) {
    if (magnitude_of(value) > kInfBits) return kNanBits >> 16;
    const std::uint32_t bits = bits_of(value);
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
};

struct F16 {
  using Storage = std::uint16_t;
  static constexpr float kLargest = 65504.0F;
  static FP8COMM_HOST_DEVICE float load(Storage value) { return widen(value, f16_format()); }
  static FP8COMM_HOST_DEVICE Storage store(float value) {
    const std::uint32_t magnitude = magnitude_of(value);
    if (magnitude > kInfBits) return kNanBits >> 16;
    const std::uint32_t rest =
        magnitude >= bits_of(65520.0F) ? 0x7C00 : narrow(magnitude, f16_format());
    return ((bits_of(value) & kSignBit) >> 16) | rest;
  }
};

/// The multiplier that encodes a group with an f32 scale. The values, and so `amax`, have already
/// been divided by `headroom_factor`.
FP8COMM_HOST_DEVICE float encoding_scale(std::uint32_t amax, FloatFormat format, bool pow2,
                                         float headroom_factor = 1) {
  static_assert(static_cast<float>(kAmaxFloor) < kAmaxFloor, "the comparison below is then exact");
  if (amax >= kInfBits) return float_of(kNanBits);
  const float scale = float_of(amax) * headroom_factor > static_cast<float>(kAmaxFloor)
                          ? format.largest / float_of(amax)
                          : format.scale_at_floor * headroom_factor;
  return pow2 ? float_of(bits_of(scale) & kInfBits) : scale;
}

/// The f32 scale to store, which is the multiplier that decodes, times `factor`.
FP8COMM_HOST_DEVICE float decoding_scale(float encoding, float factor = 1) {
  return F32::store(factor / encoding);
}

/// The e8m0 scale to store: the smallest power of two at which `amax` fits the format.
FP8COMM_HOST_DEVICE std::uint8_t mx_exponent(std::uint32_t amax, FloatFormat format) {
  if (amax >= kInfBits) return kNanExponent;
  const std::uint32_t ratio = bits_of(float_of(amax) * format.inverse_largest);
  constexpr std::uint32_t kSmallestScale = 0x00400000;  // 2^-127, a subnormal.
  return ratio <= kSmallestScale ? 0 : (ratio + 0x007FFFFF) >> 23;
}

FP8COMM_HOST_DEVICE float mx_decoding_scale(std::uint8_t exponent) {
  if (exponent == kNanExponent) return float_of(kNanBits);
  return float_of(exponent == 0 ? 0x00400000U : std::uint32_t{exponent} << 23);
}

FP8COMM_HOST_DEVICE float mx_encoding_scale(std::uint8_t exponent) {
  return mx_decoding_scale(exponent == kNanExponent ? exponent : 254 - exponent);
}

/// In a format without NaN it is the largest value, and its group's scale is the NaN.
FP8COMM_HOST_DEVICE std::uint8_t nan_code(FloatFormat format) { return format.magnitude_mask; }

/// Rounds a scaled value to the nearest code. It saturates, even from Inf.
FP8COMM_HOST_DEVICE std::uint8_t to_code(float scaled, FloatFormat format) {
  const std::uint32_t magnitude = magnitude_of(scaled);
  if (magnitude > kInfBits) return nan_code(format);
  const std::uint32_t sign = (bits_of(scaled) & kSignBit) >> (32 - format.bits);
  return sign |
         (magnitude < bits_of(format.largest) ? narrow(magnitude, format) : format.largest_code);
}

/// The distance between neighbouring codes at a scaled value, away from zero.
FP8COMM_HOST_DEVICE float step_at(float scaled, FloatFormat format) {
  const std::uint32_t lowest = 128 - format.bias;
  const std::uint32_t exponent = magnitude_of(scaled) >> 23;
  return float_of(((exponent < lowest ? lowest : exponent) - format.mantissa) << 23);
}

/// The largest error of rounding, in steps between codes, with room for the f32 roundings around
/// it.
FP8COMM_HOST_DEVICE float rounding_steps(bool stochastic) {
  return (stochastic ? 1.0F : 0.5F) + 0x1p-10F;
}

constexpr std::uint32_t kFirstMix = 0x85EBCA6BU;
constexpr std::uint32_t kSecondMix = 0xC2B2AE35U;

/// 23 random bits, which are a hash of a counter that mostly advances by one.
FP8COMM_HOST_DEVICE std::uint32_t random_fraction(std::uint32_t counter) {
  const std::uint32_t hash = counter * kFirstMix;
  return (hash ^ hash >> 13) * kSecondMix >> 9;
}

/// a * b + c, where the product is exact, so that fusing the two changes no bit.
FP8COMM_HOST_DEVICE float add_exact_product(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  return __fmaf_rn(a, b, c);
#else
  return a * b + c;
#endif
}

/// The width of stochastic rounding's noise, over the power of two below the value. It is just
/// under one step, so that a value that is a code never reaches a tie.
FP8COMM_HOST_DEVICE constexpr float noise_width(FloatFormat format) {
  return (1 - 0x1p-16F) / static_cast<float>(1 << format.mantissa);
}

/// Moves a scaled value onto one of the two codes beside it, and the more likely onto the nearer.
/// It adds uniform noise, which `counter` selects, and rounds to a whole number of steps. A value
/// beyond the format's largest stays at least as large as that.
FP8COMM_HOST_DEVICE float round_stochastically(float scaled, std::uint32_t counter,
                                               FloatFormat format) {
  const float smallest_normal = float_of((128 - format.bias) << 23);
  const float limited = fminf(fmaxf(fabsf(scaled), smallest_normal), format.largest);
  const float power = float_of(bits_of(limited) & kInfBits);
  const float uniform = float_of(bits_of(1.0F) + random_fraction(counter)) - 1.5F;
  const float noisy = add_exact_product(uniform * noise_width(format), power, fabsf(scaled));
  // Times `power`, it is a number whose last bit is worth one step, even if `noisy` is negative.
  const float anchor = 1.5F * power_of_two(23 - format.mantissa);
  const float rounded = add_exact_product(-anchor, power, add_exact_product(anchor, power, noisy));
  return float_of(bits_of(rounded) | (bits_of(scaled) & kSignBit));
}

/// Whether every code times `scale` fits the wide type, so that decode() is a plain product.
template <class Wide>
FP8COMM_HOST_DEVICE bool never_saturates(float scale, FloatFormat format) {
  return magnitude_of(scale * format.largest) <= bits_of(Wide::kLargest);
}

/// A code's value times its scale, ready for Wide::store(). A product of finite factors saturates.
template <class Wide>
FP8COMM_HOST_DEVICE float decode(float code, float scale) {
  const float value = code * scale;
  const bool finite = magnitude_of(code) < kInfBits && magnitude_of(scale) < kInfBits;
  if (!finite || magnitude_of(value) <= bits_of(Wide::kLargest)) return value;
  return float_of((bits_of(value) & kSignBit) | bits_of(Wide::kLargest));
}

/// The `tolerance` with which decode() always saturates.
constexpr float kAlwaysSaturate = std::numeric_limits<float>::infinity();

/// The same, but it gives Inf where even a code `tolerance` steps nearer to zero would be out of
/// range: then the value had overflowed before it was rounded.
template <class Wide>
FP8COMM_HOST_DEVICE float decode(float code, float scale, FloatFormat format, float tolerance) {
  const float value = decode<Wide>(code, scale);
  const float least = (float_of(magnitude_of(code)) - tolerance * step_at(code, format)) *
                      float_of(magnitude_of(scale));
  return least > Wide::kLargest ? float_of((bits_of(value) & kSignBit) | kInfBits) : value;
}

}  // namespace fp8comm::detail
