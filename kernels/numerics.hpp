#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

// The scalar definition of every bit that a cast writes, for host and device alike. Vector code
// and hardware conversions are tested against the same oracle as this.

#ifdef __CUDACC__
#define FP8COMM_BOTH __host__ __device__ __forceinline__
#else
#define FP8COMM_BOTH inline
#endif

namespace fp8comm::detail {

constexpr std::uint32_t kSignBit = 0x80000000U;
constexpr std::uint32_t kInfBits = 0x7F800000U;
/// What a GPU's arithmetic returns for every NaN. Its upper half is a NaN in bf16 and f16.
constexpr std::uint32_t kNanBits = 0x7FFFFFFFU;
constexpr std::uint8_t kNanCode = 0x7F;
constexpr std::uint8_t kNanExponent = 0xFF;

FP8COMM_BOTH std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FP8COMM_BOTH float float_of(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FP8COMM_BOTH float power_of_two(std::uint32_t exponent) { return float_of((127 + exponent) << 23); }

/// Magnitudes compare as integers, with NaN above Inf, so that no maximum can drop a NaN.
FP8COMM_BOTH std::uint32_t magnitude_of(float value) { return bits_of(value) & ~kSignBit; }

FP8COMM_BOTH std::uint32_t canonical(std::uint32_t magnitude) {
  return magnitude > kInfBits ? kNanBits : magnitude;
}

/// A binary float of up to 16 bits.
struct Format {
  int width;
  int mantissa;
  int bias;
  float largest;
  std::uint32_t largest_code;
  bool has_inf;
};

FP8COMM_BOTH constexpr Format fp8_format(bool e5m2) {
  return e5m2 ? Format{8, 2, 15, 57344.0F, 0x7B, true} : Format{8, 3, 7, 448.0F, 0x7E, false};
}
FP8COMM_BOTH constexpr Format fnuz_format(bool e5m2) {
  return e5m2 ? Format{8, 2, 16, 57344.0F, 0x7F, false} : Format{8, 3, 8, 240.0F, 0x7F, false};
}
FP8COMM_BOTH constexpr Format f16_format() { return {16, 10, 15, 65504.0F, 0x7BFF, true}; }

/// Rounds a finite magnitude to nearest even. The result must not exceed format.largest.
FP8COMM_BOTH std::uint32_t narrow(std::uint32_t magnitude, Format format) {
  // Adding a power of two whose last bit is the format's step leaves the count of steps there.
  const std::uint32_t lowest = 128 - format.bias;
  const std::uint32_t exponent = (magnitude >> 23) < lowest ? lowest : magnitude >> 23;
  const std::uint32_t anchor = (exponent + 23 - format.mantissa) << 23;
  const std::uint32_t steps = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
  return ((exponent - lowest) << format.mantissa) + steps;
}

FP8COMM_BOTH float widen(std::uint32_t code, Format format) {
  const std::uint32_t sign = (code >> (format.width - 1)) << 31;
  const std::uint32_t rest = code & ((1U << (format.width - 1)) - 1);
  if (rest > format.largest_code) {
    return float_of(format.has_inf && rest == format.largest_code + 1 ? sign | kInfBits : kNanBits);
  }
  // The fields, moved into an f32, are worth the code but for the difference of the biases.
  return float_of(sign | rest << (23 - format.mantissa)) * float_of((254 - format.bias) << 23);
}

// The wide types. store() rounds to nearest even, and overflows to Inf.

struct F32 {
  using Storage = float;
  static constexpr float kLargest = 0x1.FFFFFEp127F;
  static FP8COMM_BOTH float load(Storage value) { return value; }
  static FP8COMM_BOTH Storage store(float value) {
    return magnitude_of(value) > kInfBits ? float_of(kNanBits) : value;
  }
};

struct BF16 {
  using Storage = std::uint16_t;
  static constexpr float kLargest = 0x1.FEp127F;
  static FP8COMM_BOTH float load(Storage value) { return float_of(std::uint32_t{value} << 16); }
  static FP8COMM_BOTH Storage store(float value) {
    if (magnitude_of(value) > kInfBits) return kNanBits >> 16;
    const std::uint32_t bits = bits_of(value);
    return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  }
};

struct F16 {
  using Storage = std::uint16_t;
  static constexpr float kLargest = 65504.0F;
  static FP8COMM_BOTH float load(Storage value) { return widen(value, f16_format()); }
  static FP8COMM_BOTH Storage store(float value) {
    const std::uint32_t magnitude = magnitude_of(value);
    if (magnitude > kInfBits) return kNanBits >> 16;
    const std::uint32_t rest =
        magnitude >= bits_of(65520.0F) ? 0x7C00 : narrow(magnitude, f16_format());
    return ((bits_of(value) & kSignBit) >> 16) | rest;
  }
};

/// The multiplier that encodes a group with an f32 scale. Its values count multiples of `unit`.
FP8COMM_BOTH float encoding_scale(std::uint32_t amax, Format format, bool pow2, float unit = 1) {
  constexpr double kFloor = 1e-12;
  static_assert(static_cast<float>(kFloor) < kFloor, "the comparison below is then exact");
  if (amax >= kInfBits) return float_of(kNanBits);
  constexpr auto kAtFloorE4m3 = static_cast<float>(fp8_format(false).largest / kFloor);
  constexpr auto kAtFloorE5m2 = static_cast<float>(fp8_format(true).largest / kFloor);
  const float at_floor = format.has_inf ? kAtFloorE5m2 : kAtFloorE4m3;
  const float scale = float_of(amax) * unit > static_cast<float>(kFloor)
                          ? format.largest / float_of(amax)
                          : at_floor * unit;
  return pow2 ? float_of(bits_of(scale) & kInfBits) : scale;
}

/// The stored f32 scale.
FP8COMM_BOTH float decoding_scale(float encoding, float unit = 1) {
  return F32::store(unit / encoding);
}

/// The stored e8m0 scale.
FP8COMM_BOTH std::uint8_t mx_exponent(std::uint32_t amax, Format format) {
  if (amax >= kInfBits) return kNanExponent;
  constexpr float kInverseE4m3 = 1.0F / fp8_format(false).largest;
  constexpr float kInverseE5m2 = 1.0F / fp8_format(true).largest;
  const std::uint32_t ratio =
      bits_of(float_of(amax) * (format.has_inf ? kInverseE5m2 : kInverseE4m3));
  constexpr std::uint32_t kSmallestScale = 0x00400000;  // 2^-127, a subnormal.
  return ratio <= kSmallestScale ? 0 : (ratio + 0x007FFFFF) >> 23;
}

FP8COMM_BOTH float mx_decoding_scale(std::uint8_t exponent) {
  if (exponent == kNanExponent) return float_of(kNanBits);
  return float_of(exponent == 0 ? 0x00400000U : std::uint32_t{exponent} << 23);
}

FP8COMM_BOTH float mx_encoding_scale(std::uint8_t exponent) {
  return mx_decoding_scale(exponent == kNanExponent ? exponent : 254 - exponent);
}

/// Rounds a scaled value. It saturates, even from Inf.
FP8COMM_BOTH std::uint8_t to_code(float scaled, Format format) {
  const std::uint32_t magnitude = magnitude_of(scaled);
  if (magnitude > kInfBits) return kNanCode;
  const std::uint32_t sign = (bits_of(scaled) & kSignBit) >> 24;
  return sign |
         (magnitude < bits_of(format.largest) ? narrow(magnitude, format) : format.largest_code);
}

/// The distance between neighbouring codes at a scaled value, away from zero.
FP8COMM_BOTH float step_at(float scaled, Format format) {
  const std::uint32_t lowest = 128 - format.bias;
  const std::uint32_t exponent = magnitude_of(scaled) >> 23;
  return float_of(((exponent < lowest ? lowest : exponent) - format.mantissa) << 23);
}

/// The most steps by which a code is off, with room for the f32 roundings around it.
FP8COMM_BOTH float rounding_steps(bool stochastic) { return (stochastic ? 1.0F : 0.5F) + 0x1p-10F; }

/// 23 random bits.
FP8COMM_BOTH std::uint32_t random_fraction(std::uint64_t counter) {
  std::uint32_t draw =
      static_cast<std::uint32_t>(counter) + static_cast<std::uint32_t>(counter >> 32) * 0x9E3779B9U;
  draw = (draw ^ draw >> 16) * 0x85EBCA6BU;
  draw = (draw ^ draw >> 13) * 0xC2B2AE35U;
  return draw >> 9;
}

/// Moves a scaled value onto one of the two codes beside it, by the draw numbered `counter`.
FP8COMM_BOTH float dither(float scaled, std::uint64_t counter, Format format) {
  const float chance = float_of(bits_of(1.0F) | random_fraction(counter)) - 1.0F;

  const std::uint32_t magnitude = magnitude_of(scaled);
  const float step = step_at(scaled, format);
  const float anchor = step * 0x1p23F;
  const float nearest = (float_of(magnitude) + anchor) - anchor;
  const float distance = float_of(magnitude) - nearest;
  const float other = distance < 0 ? nearest - step : nearest + step;
  const float chosen = chance * step < float_of(magnitude_of(distance)) ? other : nearest;
  return magnitude >= bits_of(format.largest)
             ? scaled
             : float_of(bits_of(chosen) | (bits_of(scaled) & kSignBit));
}

/// Whether decode() is a bare product for every code of a group.
template <class Wide>
FP8COMM_BOTH bool never_saturates(float scale, Format format) {
  return magnitude_of(scale * format.largest) <= bits_of(Wide::kLargest);
}

/// Ready for Wide::store().
template <class Wide>
FP8COMM_BOTH float decode(float code, float scale) {
  const float value = code * scale;
  const bool finite = magnitude_of(code) < kInfBits && magnitude_of(scale) < kInfBits;
  if (!finite || magnitude_of(value) <= bits_of(Wide::kLargest)) return value;
  return float_of((bits_of(value) & kSignBit) | bits_of(Wide::kLargest));
}

/// As a `tolerance`, it makes every finite value saturate.
constexpr float kAlwaysSaturate = std::numeric_limits<float>::infinity();

/// The same, but Inf where even a code `tolerance` steps nearer to zero would be out of range.
template <class Wide>
FP8COMM_BOTH float decode(float code, float scale, Format format, float tolerance) {
  const float value = decode<Wide>(code, scale);
  const float least = (float_of(magnitude_of(code)) - tolerance * step_at(code, format)) *
                      float_of(magnitude_of(scale));
  return least > Wide::kLargest ? float_of((bits_of(value) & kSignBit) | kInfBits) : value;
}

}  // namespace fp8comm::detail
