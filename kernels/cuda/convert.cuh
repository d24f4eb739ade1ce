#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "kernels/cuda/job.hpp"

// Casts in registers. They take a batch of 32 elements, which is the smallest scale group.

namespace fp8comm::detail::cuda {

template <int kBytes>
struct alignas(16) Words {
  std::uint32_t word[kBytes / 4];
};

template <class Wide>
using Values = Words<kMxBlock * sizeof(typename Wide::Storage)>;
using Codes = Words<kMxBlock>;
/// This many codes are a whole number of packets in every format.
constexpr int kPackedRun = 64;

template <Format kFormat, int kCodes>
using PackedCodes = Words<kCodes * format_row(kFormat).bits / 8>;

/// Gives a byte to each of the codes at the start of `packed`.
template <int kBits, int kCodes, class Block>
__device__ __forceinline__ Words<kCodes> spread_codes(const Block& packed) {
  Words<kCodes> spread;
#pragma unroll
  for (int i = 0; i < kCodes / 4; ++i) {
    const int word = 4 * kBits * i / 32;
    const int shift = 4 * kBits * i % 32;
    const std::uint32_t next = shift + 4 * kBits > 32 ? packed.word[word + 1] : 0;
    spread.word[i] = spread_word<kBits>(__funnelshift_r(packed.word[word], next, shift));
  }
  return spread;
}

template <class Wide>
__device__ __forceinline__ float2 widen_pair(std::uint32_t word) {
  if constexpr (std::is_same_v<Wide, BF16>) {
    return {float_of(word << 16), float_of(word & 0xFFFF0000)};
  } else {
    __half2_raw raw;
    memcpy(&raw, &word, sizeof raw);
    return __half22float2(raw);
  }
}

template <class Wide, class Block>
__device__ __forceinline__ float2 get_pair(const Block& values, int pair) {
  if constexpr (std::is_same_v<Wide, F32>) {
    return {float_of(values.word[2 * pair]), float_of(values.word[2 * pair + 1])};
  } else {
    return widen_pair<Wide>(values.word[pair]);
  }
}

template <class Wide, class Block>
__device__ __forceinline__ void set_pair(Block& values, int pair, float2 both) {
  if constexpr (std::is_same_v<Wide, F32>) {
    values.word[2 * pair] = bits_of(both.x);
    values.word[2 * pair + 1] = bits_of(both.y);
  } else if constexpr (std::is_same_v<Wide, BF16>) {
    const __nv_bfloat162_raw raw = __float22bfloat162_rn(both);
    memcpy(values.word + pair, &raw, sizeof raw);
  } else {
    const __half2_raw raw = __float22half2_rn(both);
    memcpy(values.word + pair, &raw, sizeof raw);
  }
}

template <class Wide>
__device__ __forceinline__ std::uint32_t measure(const Values<Wide>& values) {
  std::uint32_t largest = 0;
  if constexpr (std::is_same_v<Wide, F32>) {
#pragma unroll
    for (const std::uint32_t word : values.word) largest = max(largest, word & ~kSignBit);
    return largest;
  } else {
#pragma unroll
    for (const std::uint32_t word : values.word) largest = __vmaxu2(largest, word & 0x7FFF7FFF);
    return bits_of(widen_pair<Wide>(max(largest >> 16, largest & 0xFFFF)).x);
  }
}

/// CUDA's name for a format that this GPU converts by itself. Others take the scalar definition.
template <Format kFormat>
struct HardwareFormat {};
#if __CUDA_ARCH__ >= 890
template <>
struct HardwareFormat<Format::e4m3> : std::integral_constant<__nv_fp8_interpretation_t, __NV_E4M3> {
};
template <>
struct HardwareFormat<Format::e5m2> : std::integral_constant<__nv_fp8_interpretation_t, __NV_E5M2> {
};
#endif

template <Format kFormat>
concept InHardware = requires { HardwareFormat<kFormat>::value; };

/// The code of a magnitude, for a format with two exponent bits and no NaN.
///
/// Codes grow along three lines, whose slope halves at 2 and at 4, and the lowest line is the right
/// one. Adding 2^23 rounds to an integer. A NaN loses each minimum, which leaves nan_code().
template <Format kFormat>
__device__ __forceinline__ std::uint32_t to_e2_magnitude(float scaled) {
  constexpr FloatFormat kRow = format_row(kFormat);
  static_assert(kRow.exponent == 2);
  constexpr float kAnchor = 0x1p23F;
  constexpr float kCodeOfOne = 1 << kRow.mantissa;
  float code = kAnchor + kRow.largest_code;
#pragma unroll
  for (int line = 0; line < 3; ++line) {
    code = fminf(code,
                 __fmaf_rn(fabsf(scaled), kCodeOfOne / (1 << line), kAnchor + line * kCodeOfOne));
  }
  return bits_of(code) - bits_of(kAnchor);
}

/// Two codes of a format that has a NaN. A NaN must be one that arithmetic returned, which has no
/// sign.
template <Format kFormat>
__device__ __forceinline__ std::uint32_t to_codes(float2 scaled) {
  if constexpr (InHardware<kFormat>) {
    return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, HardwareFormat<kFormat>::value);
  } else {
    return to_code(scaled.x, format_row(kFormat)) | to_code(scaled.y, format_row(kFormat)) << 8;
  }
}

/// The codes of `scaled(0)` to `scaled(kCodes - 1)`, packed. NaNs are as for to_codes().
template <Format kFormat, int kCodes, class Scaled>
__device__ __forceinline__ PackedCodes<kFormat, kCodes> to_packed_codes(Scaled scaled) {
  constexpr int kBits = format_row(kFormat).bits;
  constexpr int kRun = 32 % kBits == 0 ? 32 / kBits : 4;  // As many as one word takes at a time.
  PackedCodes<kFormat, kCodes> packed{};
#pragma unroll
  for (int first = 0; first < kCodes; first += kRun) {
    std::uint32_t run = 0;
    if constexpr (format_row(kFormat).nan == NanRule::none) {
      std::uint32_t signs = 0;
#pragma unroll
      for (int i = first + kRun - 1; i >= first; --i) {
        const float value = scaled(i);
        run = (run << kBits) + to_e2_magnitude<kFormat>(value);
        signs = __funnelshift_l(bits_of(value), signs, kBits);
      }
      constexpr std::uint32_t kOnes = ((std::uint64_t{1} << kRun * kBits) - 1) / ((1 << kBits) - 1);
      run |= signs & kOnes << (kBits - 1);
    } else {
      run = to_codes<kFormat>({scaled(first), scaled(first + 1)}) |
            to_codes<kFormat>({scaled(first + 2), scaled(first + 3)}) << 16;
    }
    const int word = first * kBits / 32;
    const int shift = first * kBits % 32;
    packed.word[word] |= run << shift;
    if (shift + kRun * kBits > 32) packed.word[word + 1] |= run >> (32 - shift);
  }
  return packed;
}

/// A word in which some byte has a code in its highest bits, and the number of that byte. The
/// codes lie `kStride` bits apart. Neighbours share their shifts.
template <int kBits, int kStride, class Block>
__device__ __forceinline__ uint2 top_aligned(const Block& codes, int index) {
  const int end = index * kStride + kBits;
  const int byte = (end - 1) / 8;
  const std::uint32_t below = kStride % 4 != 0 && byte >= 4 ? codes.word[byte / 4 - 1] : 0;
  return {__funnelshift_l(below, codes.word[byte / 4], -end & 7), byte % 4U};
}

/// The values of two neighbouring codes. They are spread, unless `kStride` is the format's bits.
template <Format kFormat, int kStride = 8, class Block>
__device__ __forceinline__ float2 get_code_pair(const Block& codes, int pair) {
  constexpr FloatFormat kRow = format_row(kFormat);
  if constexpr (kFormat == Format::e2m1 && kStride == kRow.bits) {
    // Each magnitude is the high byte of an f16, so one permutation looks up four of them.
    constexpr uint2 kHighBytes = {0x3E3C3800, 0x46444240};
    const std::uint32_t eight = codes.word[pair / 4];
    const bool is_upper = pair % 4 >= 2;
    const std::uint32_t magnitudes =
        __byte_perm(kHighBytes.x, kHighBytes.y, (eight & 0x77777777) >> (is_upper ? 16 : 0));
    const std::uint32_t signs = __byte_perm(eight << 4, eight, is_upper ? 0x7362 : 0x5140);
    return widen_pair<F16>(
        __byte_perm(magnitudes | (signs & 0x80808080), 0, pair % 2 == 0 ? 0x1404 : 0x3424));
  } else if constexpr (kRow.nan == NanRule::none) {
    const uint2 first = top_aligned<kRow.bits, kStride>(codes, 2 * pair);
    const uint2 second = top_aligned<kRow.bits, kStride>(codes, 2 * pair + 1);
    const std::uint32_t tops = __byte_perm(first.x, second.x, first.y << 4 | (4 + second.y) << 12);
    // Moved into an f16, a code's fields give its value but for the difference of the biases.
    constexpr FloatFormat kHalf = f16_format();
    constexpr std::uint32_t kFields = kRow.magnitude_mask << (kHalf.mantissa - kRow.mantissa);
    const std::uint32_t halves =
        (tops & 0x80008000) | (tops >> (kHalf.exponent - kRow.exponent) & kFields * 0x10001);
    constexpr std::uint16_t kBiasFactor = (2 * kHalf.bias - kRow.bias) << kHalf.mantissa;
    __half2_raw raw;
    memcpy(&raw, &halves, sizeof raw);
    return __half22float2(__hmul2(raw, __half2half2(__ushort_as_half(kBiasFactor))));
  } else {
    const auto both = static_cast<std::uint16_t>(codes.word[pair / 2] >> (pair % 2 * 16));
    if constexpr (InHardware<kFormat>) {
      return __half22float2(__nv_cvt_fp8x2_to_halfraw2(both, HardwareFormat<kFormat>::value));
    } else {
      return {widen(both & 0xFF, kRow), widen(both >> 8, kRow)};
    }
  }
}

template <class Wide, Format kFormat, bool kStochastic>
__device__ __forceinline__ PackedCodes<kFormat, kMxBlock> encode_all(const Values<Wide>& values,
                                                                     float scale,
                                                                     std::uint32_t counter) {
  return to_packed_codes<kFormat, kMxBlock>([&](int i) {
    const float2 both = get_pair<Wide>(values, i / 2);
    const float value = i % 2 == 0 ? both.x : both.y;
    float product = value * scale;
    // Adding zero times a value changes no finite one, and turns an Inf into a NaN. In a format
    // without NaN, an Inf has made the scale NaN already.
    if (format_row(kFormat).nan != NanRule::none) product = __fmaf_rn(value, 0.0F, product);
    return kStochastic ? round_stochastically(product, counter + i, format_row(kFormat)) : product;
  });
}

/// The scale must pass never_saturates().
template <class Wide, Format kFormat>
__device__ __forceinline__ Values<Wide> decode_all(const Codes& codes, float scale) {
  Values<Wide> values;
#pragma unroll
  for (int pair = 0; pair < kMxBlock / 2; ++pair) {
    const float2 both = get_code_pair<kFormat>(codes, pair);
    set_pair<Wide>(values, pair, {both.x * scale, both.y * scale});
  }
  return values;
}

}  // namespace fp8comm::detail::cuda
