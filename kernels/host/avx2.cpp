#include "fp8comm/error.hpp"
#include "kernels/host/scalar_loops.hpp"
#include "kernels/host/span_ops.hpp"

#ifdef __x86_64__

#include <immintrin.h>

#include <type_traits>

// An attribute rather than a compiler flag, so that no shared inline function is built for AVX2.
#define FP8COMM_AVX2 __attribute__((target("avx2,f16c")))

namespace fp8comm::detail::host {
namespace {

constexpr std::int64_t kStep = 32;
constexpr std::int64_t kDecodeAhead = 2048;

/// Prefetches one step's elements. Measuring and encoding take turns on a strip, so the hardware's
/// prefetcher falls idle.
template <class Storage>
void prefetch(const Storage* wide) {
  __builtin_prefetch(wide, 0, 2);
  if constexpr (sizeof(Storage) == 4) __builtin_prefetch(wide + kStep / 2, 0, 2);
}

FP8COMM_AVX2 __m256i load_bits(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

FP8COMM_AVX2 __m256i splat(std::uint32_t bits) { return _mm256_set1_epi32(static_cast<int>(bits)); }

FP8COMM_AVX2 __m256i round_to_bf16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
  return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, splat(0x7FFF)), odd), 16);
}

/// Stores sixteen values, which must be finite.
template <class Wide>
FP8COMM_AVX2 void store16(typename Wide::Storage* to, __m256 low, __m256 high) {
  if constexpr (std::is_same_v<Wide, F32>) {
    _mm256_storeu_ps(to, low);
    _mm256_storeu_ps(to + 8, high);
  } else if constexpr (std::is_same_v<Wide, F16>) {
    auto* halves = reinterpret_cast<__m128i*>(to);
    _mm_storeu_si128(halves, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i packed = _mm256_packus_epi32(round_to_bf16(low), round_to_bf16(high));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xD8));
  }
}

template <class Wide>
FP8COMM_AVX2 __m256i larger(__m256i a, __m256i b) {
  return std::is_same_v<Wide, F32> ? _mm256_max_epu32(a, b) : _mm256_max_epu16(a, b);
}

/// Each lane's largest magnitude, over a whole number of steps.
template <class Wide>
FP8COMM_AVX2 inline __m256i measure_lanes(const typename Wide::Storage* wide, std::int64_t count) {
  const __m256i mask = splat(std::is_same_v<Wide, F32> ? 0x7FFFFFFF : 0x7FFF7FFF);
  __m256i largest = _mm256_setzero_si256();
  for (std::int64_t at = 0; at < count; at += kStep) {
    for (std::int64_t i = 0; i < kStep; i += sizeof largest / sizeof *wide) {
      largest = larger<Wide>(largest, _mm256_and_si256(load_bits(wide + at + i), mask));
    }
  }
  return largest;
}

/// Interleaves two vectors in units of `kBits`, and halves the lanes of each.
template <class Wide, int kBits>
FP8COMM_AVX2 __m256i fold(__m256i a, __m256i b) {
  if (kBits == 16) return larger<Wide>(_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b));
  if (kBits == 32) return larger<Wide>(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
  return larger<Wide>(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
}

/// The largest lane of each of eight vectors, as f32.
template <class Wide>
FP8COMM_AVX2 inline __m256i largest_of_each(const __m256i (&v)[8]) {
  constexpr auto by_32 = fold<Wide, 32>;
  constexpr auto by_64 = fold<Wide, 64>;
  if constexpr (std::is_same_v<Wide, F32>) {
    const __m256i a = by_64(by_32(v[0], v[1]), by_32(v[2], v[3]));
    const __m256i b = by_64(by_32(v[4], v[5]), by_32(v[6], v[7]));
    return larger<Wide>(_mm256_permute2x128_si256(a, b, 0x20),
                        _mm256_permute2x128_si256(a, b, 0x31));
  } else {
    constexpr auto by_16 = fold<Wide, 16>;
    const __m256i all = by_64(by_32(by_16(v[0], v[1]), by_16(v[2], v[3])),
                              by_32(by_16(v[4], v[5]), by_16(v[6], v[7])));
    const __m128i halves =
        _mm_max_epu16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    return std::is_same_v<Wide, F16> ? _mm256_castps_si256(_mm256_cvtph_ps(halves))
                                     : _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
  }
}

template <class Wide>
FP8COMM_AVX2 std::uint32_t measure_group(const typename Wide::Storage* wide, std::int64_t count) {
  const std::int64_t end = count / kStep * kStep;
  const __m256i lanes[8] = {measure_lanes<Wide>(wide, end)};
  return std::max<std::uint32_t>(_mm256_cvtsi256_si32(largest_of_each<Wide>(lanes)),
                                 measure_scalars<Wide>(wide + end, count - end));
}

/// Measures whole groups, eight at a time, and returns how many it has measured.
template <class Wide, std::int64_t kGroup>
FP8COMM_AVX2 std::int64_t measure_eights(const typename Wide::Storage* wide, std::int64_t count,
                                         std::uint32_t* amax) {
  std::int64_t first = 0;
  for (; (first + 8) * kGroup <= count; first += 8) {
    __m256i lanes[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) lanes[i] = measure_lanes<Wide>(wide + (first + i) * kGroup, kGroup);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(amax + first),
                        _mm256_max_epu32(load_bits(amax + first), largest_of_each<Wide>(lanes)));
  }
  return first;
}

template <class Wide>
FP8COMM_AVX2 void measure_span(const Span& span, std::uint32_t* amax) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  std::int64_t group = 0;
  if (span.group == kMxBlock) group = measure_eights<Wide, kMxBlock>(wide, span.count, amax);
  if (span.group == kBlock) group = measure_eights<Wide, kBlock>(wide, span.count, amax);
  for (std::int64_t at = group * span.group; at < span.count; at += span.group, ++group) {
    amax[group] = std::max(amax[group],
                           measure_group<Wide>(wide + at, std::min(span.group, span.count - at)));
  }
}

FP8COMM_AVX2 __attribute__((flatten)) void scale_span(const Piece& piece, const std::uint32_t* amax,
                                                      std::int64_t first, std::int64_t count,
                                                      float* scales) {
  scale_scalars(piece, amax, first, count, scales);
}

/// The noise that round_stochastically() adds, over the power of two below the value.
template <Format kFormat>
FP8COMM_AVX2 __m256 noise8(__m256i counters) {
  const __m256i first = _mm256_mullo_epi32(counters, splat(kFirstMix));
  const __m256i hash =
      _mm256_mullo_epi32(_mm256_xor_si256(first, _mm256_srli_epi32(first, 13)), splat(kSecondMix));
  const __m256i from_one = _mm256_or_si256(_mm256_srli_epi32(hash, 9), splat(bits_of(1.0F)));
  return _mm256_mul_ps(_mm256_sub_ps(_mm256_castsi256_ps(from_one), _mm256_set1_ps(1.5F)),
                       _mm256_set1_ps(noise_width(format_row(kFormat))));
}

/// round_stochastically() of eight magnitudes, none beyond the format's largest.
template <Format kFormat>
FP8COMM_AVX2 __m256 round_stochastically8(__m256 scaled, __m256i counters) {
  constexpr FloatFormat kRow = format_row(kFormat);
  const __m256 power = _mm256_castsi256_ps(
      _mm256_max_epu32(_mm256_and_si256(_mm256_castps_si256(scaled), splat(kInfBits)),
                       splat((128 - kRow.bias) << 23)));
  const __m256 noisy = _mm256_add_ps(_mm256_mul_ps(noise8<kFormat>(counters), power), scaled);
  const __m256 anchor =
      _mm256_mul_ps(power, _mm256_set1_ps(1.5F * power_of_two(23 - kRow.mantissa)));
  return _mm256_sub_ps(_mm256_add_ps(noisy, anchor), anchor);
}

/// How an inner loop rounds. Scales that were measured from the same values need no saturation.
enum class Rounding : std::uint8_t { nearest, saturating, stochastic };

/// narrow() of eight magnitudes times `scale`, in the low seven bits of each lane.
template <Format kFormat, Rounding kRounding>
FP8COMM_AVX2 __m256i narrow8(__m256i magnitudes, __m256 scale, [[maybe_unused]] __m256i counters) {
  constexpr FloatFormat kRow = format_row(kFormat);
  constexpr std::uint32_t kLowest = 128 - kRow.bias;
  constexpr int kDropped = 23 - kRow.mantissa;
  // The anchor's low bits, being even, change no rounding. They cancel the exponent's bias.
  constexpr std::uint32_t kToAnchor = (kDropped << 23) + (-(kLowest << kRow.mantissa) & 127);
  __m256 scaled = _mm256_mul_ps(_mm256_castsi256_ps(magnitudes), scale);
  if constexpr (kRounding != Rounding::nearest)
    scaled = _mm256_min_ps(scaled, _mm256_set1_ps(kRow.largest));
  if constexpr (kRounding == Rounding::stochastic)
    scaled = round_stochastically8<kFormat>(scaled, counters);
  const __m256i exponent = _mm256_max_epu32(
      _mm256_and_si256(_mm256_castps_si256(scaled), splat(kInfBits)), splat(kLowest << 23));
  const __m256 anchor = _mm256_castsi256_ps(_mm256_add_epi32(exponent, splat(kToAnchor)));
  return _mm256_add_epi32(_mm256_castps_si256(_mm256_add_ps(scaled, anchor)),
                          _mm256_srli_epi32(exponent, kDropped));
}

/// Sixteen elements in 16-bit lanes. Saturating packs keep both a lane's sign and a value to 127.
struct Encoded {
  __m256i signs;
  __m256i magnitudes;
};

/// `counter` is the first element's.
template <class Wide, Format kFormat, Rounding kRounding>
FP8COMM_AVX2 inline Encoded encode16(const typename Wide::Storage* wide, __m256 scale,
                                     std::uint32_t counter) {
  constexpr auto kNarrow = narrow8<kFormat, kRounding>;
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  if constexpr (std::is_same_v<Wide, BF16>) {
    const __m256i bits = load_bits(wide);
    const __m256i even = _mm256_slli_epi32(_mm256_and_si256(bits, splat(0x7FFF)), 16);
    const __m256i odd = _mm256_and_si256(bits, splat(0x7FFF0000));
    const __m256i of_even = _mm256_add_epi32(splat(counter), _mm256_slli_epi32(lanes, 1));
    const __m256i of_odd = _mm256_add_epi32(of_even, splat(1));
    const __m256i both = _mm256_blend_epi16(
        kNarrow(even, scale, of_even), _mm256_slli_epi32(kNarrow(odd, scale, of_odd), 16), 0xAA);
    return {bits, _mm256_and_si256(both, splat(0x007F007F))};
  } else {
    __m256i bits[2];
    __m256i codes[2];
    for (int i = 0; i < 2; ++i) {
      bits[i] = std::is_same_v<Wide, F32> ? load_bits(wide + 8 * i)
                                          : _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128(
                                                reinterpret_cast<const __m128i*>(wide + 8 * i))));
      const __m256i counters = _mm256_add_epi32(splat(counter + 8 * i), lanes);
      codes[i] = _mm256_and_si256(
          kNarrow(_mm256_and_si256(bits[i], splat(~kSignBit)), scale, counters), splat(127));
    }
    return {_mm256_packs_epi32(bits[0], bits[1]), _mm256_packs_epi32(codes[0], codes[1])};
  }
}

/// Encodes up to `end`. Values and scales must be finite.
template <class Wide, Format kFormat, Rounding kRounding>
FP8COMM_AVX2 void encode_steps(const Span span, const float* scales, std::int64_t end) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  const int shift = span.group_shift();
  // Packs work within halves of a register, and bf16 has been through one fewer.
  const __m256i order = std::is_same_v<Wide, BF16> ? _mm256_setr_epi32(0, 1, 4, 5, 2, 3, 6, 7)
                                                   : _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  for (std::int64_t at = 0; at < end; at += kStep) {
    prefetch(wide + at + span.ahead);
    prefetch(span.codes + at + span.ahead);
    const __m256 scale = _mm256_set1_ps(scales[at >> shift]);
    const auto counter = static_cast<std::uint32_t>(span.rng_offset + at);
    const Encoded low = encode16<Wide, kFormat, kRounding>(wide + at, scale, counter);
    const Encoded high = encode16<Wide, kFormat, kRounding>(wide + at + 16, scale, counter + 16);
    __m256i signs = _mm256_and_si256(_mm256_packs_epi16(low.signs, high.signs), splat(0x80808080));
    if constexpr (is_packed(kFormat))
      signs = _mm256_srli_epi16(signs, 8 - format_row(kFormat).bits);
    const __m256i codes =
        _mm256_or_si256(signs, _mm256_packs_epi16(low.magnitudes, high.magnitudes));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(span.codes + at),
                        _mm256_permutevar8x32_epi32(codes, order));
  }
}

template <class Wide>
FP8COMM_AVX2 void encode_span(const Span& span, const float* scales, bool checked) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  const bool finite = measure_group<F32>(scales, span.groups()) < kInfBits &&
                      (!checked || measure_group<Wide>(wide, span.count) < kInfBits);
  const std::int64_t end = finite ? span.count / kStep * kStep : 0;
  visit_format(span.format, [&]<Format kFormat>(FormatTag<kFormat>) {
    const auto encode = span.stochastic ? encode_steps<Wide, kFormat, Rounding::stochastic>
                        : checked       ? encode_steps<Wide, kFormat, Rounding::saturating>
                                        : encode_steps<Wide, kFormat, Rounding::nearest>;
    encode(span, scales, end);
  });
  encode_scalars<Wide>(span, scales, end, span.count);
}

template <class Wide, Format kFormat>
FP8COMM_AVX2 void decode_groups(const Span span, const float* scales) {
  constexpr FloatFormat kRow = format_row(kFormat);
  // Moved into an f16, a code's fields give its value but for the difference of the biases.
  constexpr int kShift = f16_format().mantissa - kRow.mantissa;
  constexpr int kUnusedExponent = f16_format().exponent - kRow.exponent;
  constexpr float kBiasFactor = 1 << (f16_format().bias - kRow.bias);
  constexpr std::uint32_t kSignAndFields = 0x8000 | kRow.magnitude_mask << kShift;
  auto* wide = reinterpret_cast<typename Wide::Storage*>(span.wide);
  const int shift = span.group_shift();
  const float largest_scale = float_of(measure_group<F32>(scales, span.groups()));
  const bool stays_finite =
      never_saturates<Wide>(largest_scale, kRow) && largest_scale * kBiasFactor <= F32::kLargest;
  const std::int64_t end = stays_finite ? span.count / kStep * kStep : 0;
  for (std::int64_t at = 0; at < end; at += kStep) {
    prefetch(wide + at + kDecodeAhead);
    __builtin_prefetch(span.codes + at + kDecodeAhead);
    const __m256i special = _mm256_cmpgt_epi8(
        _mm256_and_si256(load_bits(span.codes + at), _mm256_set1_epi8(kRow.magnitude_mask)),
        _mm256_set1_epi8(kRow.largest_code));
    if (kRow.nan != NanRule::none && _mm256_movemask_epi8(special) != 0) [[unlikely]] {
      decode_scalars<Wide>(span, scales, at, at + kStep);
      continue;
    }
    const __m256 scale =
        _mm256_mul_ps(_mm256_set1_ps(scales[at >> shift]), _mm256_set1_ps(kBiasFactor));
    for (std::int64_t i = at; i < at + kStep; i += 16) {
      const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(span.codes + i));
      __m256i halves = _mm256_cvtepi8_epi16(codes);
      // Either way, the sign fills the bits above the fields.
      halves = is_packed(kFormat)
                   ? _mm256_srai_epi16(_mm256_slli_epi16(halves, 16 - kRow.bits), kUnusedExponent)
                   : _mm256_slli_epi16(halves, kShift);
      if constexpr (kUnusedExponent > 0)
        halves = _mm256_and_si256(halves, splat(kSignAndFields * 0x10001));
      store16<Wide>(wide + i, _mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), scale),
                    _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), scale));
    }
  }
  decode_scalars<Wide>(span, scales, end, span.count);
}

template <class Wide>
void decode_span(const Span& span, const float* scales) {
  visit_format(span.format, [&]<Format kFormat>(FormatTag<kFormat>) {
    decode_groups<Wide, kFormat>(span, scales);
  });
}

}  // namespace

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

SpanOps avx2_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, scale_span, encode_span<Wide>, decode_span<Wide>,
           sizeof(typename Wide::Storage)};
  });
  return ops;
}

}  // namespace fp8comm::detail::host

#else

namespace fp8comm::detail::host {

bool has_avx2() { return false; }

SpanOps avx2_ops(Element) { throw Unsupported("AVX2 needs an x86-64 processor"); }

}  // namespace fp8comm::detail::host

#endif
