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
/// The passes over a strip take turns, so the hardware's prefetcher alone would fall idle.
constexpr std::int64_t kPrefetchElements = 2048;

FP8COMM_AVX2 __m256i load_bits(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

FP8COMM_AVX2 __m256i splat(std::uint32_t bits) { return _mm256_set1_epi32(static_cast<int>(bits)); }

template <class Wide>
FP8COMM_AVX2 __m256 load8(const typename Wide::Storage* from) {
  if constexpr (std::is_same_v<Wide, F32>) {
    return _mm256_loadu_ps(from);
  } else {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<Wide, F16>) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
}

FP8COMM_AVX2 __m256i round_to_bf16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
  return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, splat(0x7FFF)), odd), 16);
}

/// Of finite values.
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
FP8COMM_AVX2 std::uint32_t measure_group(const typename Wide::Storage* wide, std::int64_t count) {
  constexpr bool kF32 = std::is_same_v<Wide, F32>;
  constexpr std::int64_t kLanes = kF32 ? 8 : 16;
  const __m256i mask = splat(kF32 ? 0x7FFFFFFF : 0x7FFF7FFF);
  __m256i most = _mm256_setzero_si256();
  std::int64_t at = 0;
  for (; at + kStep <= count; at += kStep) {
    for (std::int64_t i = 0; i < kStep; i += kLanes) {
      const __m256i bits = _mm256_and_si256(load_bits(wide + at + i), mask);
      most = kF32 ? _mm256_max_epu32(most, bits) : _mm256_max_epu16(most, bits);
    }
  }
  const __m128i low = _mm256_castsi256_si128(most);
  const __m128i high = _mm256_extracti128_si256(most, 1);
  std::uint32_t amax = 0;
  if constexpr (kF32) {
    __m128i four = _mm_max_epu32(low, high);
    four = _mm_max_epu32(four, _mm_shuffle_epi32(four, 0x4E));
    amax = _mm_cvtsi128_si32(_mm_max_epu32(four, _mm_shuffle_epi32(four, 0xB1)));
  } else {
    const __m128i flipped = _mm_xor_si128(_mm_max_epu16(low, high), _mm_set1_epi32(-1));
    const auto half = static_cast<std::uint16_t>(~_mm_cvtsi128_si32(_mm_minpos_epu16(flipped)));
    amax = bits_of(std::is_same_v<Wide, F16> ? _cvtsh_ss(half) : BF16::load(half));
  }
  return at == count ? amax : std::max(amax, measure_scalars<Wide>(wide + at, count - at));
}

template <class Wide>
FP8COMM_AVX2 void measure_span(const Span& span, std::uint32_t* amax) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  const Span local = span;
  for (std::int64_t at = 0; at < local.count; at += local.group, ++amax) {
    *amax =
        std::max(*amax, measure_group<Wide>(wide + at, std::min(local.group, local.count - at)));
  }
}

/// narrow() of eight scaled values' magnitudes, after saturation.
template <bool kE5m2>
FP8COMM_AVX2 __m256i narrow8(__m256i scaled) {
  constexpr Format kFormat = fp8_format(kE5m2);
  constexpr std::uint32_t kLowest = 128 - kFormat.bias;
  constexpr int kDropped = 23 - kFormat.mantissa;
  const __m256i magnitude =
      _mm256_min_epu32(_mm256_and_si256(scaled, splat(~kSignBit)), splat(bits_of(kFormat.largest)));
  const __m256i exponent =
      _mm256_max_epu32(_mm256_and_si256(magnitude, splat(kInfBits)), splat(kLowest << 23));
  const __m256i anchor = _mm256_add_epi32(exponent, splat(kDropped << 23));
  const __m256i steps = _mm256_castps_si256(
      _mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(anchor)));
  const __m256i biased = _mm256_add_epi32(steps, _mm256_srli_epi32(exponent, kDropped));
  return _mm256_and_si256(_mm256_sub_epi32(biased, splat(kLowest << kFormat.mantissa)), splat(127));
}

/// Saturating packs keep each lane's sign, and a value up to 127. Lanes come out interleaved.
FP8COMM_AVX2 __m256i pack_bytes(__m256i a, __m256i b, __m256i c, __m256i d) {
  return _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

template <class Wide>
FP8COMM_AVX2 __m256i scale8(const typename Wide::Storage* wide, __m256 scale) {
  return _mm256_castps_si256(_mm256_mul_ps(load8<Wide>(wide), scale));
}

template <class Wide, bool kE5m2>
FP8COMM_AVX2 void encode_groups(const Span span, const float* scales, bool checked) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  for (std::int64_t begin = 0; begin < span.count; begin += span.group, ++scales) {
    const std::int64_t end = std::min(begin + span.group, span.count);
    const __m256 scale = _mm256_set1_ps(*scales);
    const bool finite = magnitude_of(*scales) < kInfBits &&
                        (!checked || measure_group<Wide>(wide + begin, end - begin) < kInfBits);
    std::int64_t at = begin;
    for (; finite && at + kStep <= end; at += kStep) {
      __builtin_prefetch(wide + at + kPrefetchElements);
      if constexpr (std::is_same_v<Wide, F32>)
        __builtin_prefetch(wide + at + kPrefetchElements + 16);
      const __m256i a = scale8<Wide>(wide + at, scale);
      const __m256i b = scale8<Wide>(wide + at + 8, scale);
      const __m256i c = scale8<Wide>(wide + at + 16, scale);
      const __m256i d = scale8<Wide>(wide + at + 24, scale);
      const __m256i codes = _mm256_or_si256(
          _mm256_and_si256(pack_bytes(a, b, c, d), splat(0x80808080)),
          pack_bytes(narrow8<kE5m2>(a), narrow8<kE5m2>(b), narrow8<kE5m2>(c), narrow8<kE5m2>(d)));
      _mm256_storeu_si256(
          reinterpret_cast<__m256i*>(span.codes + at),
          _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    if (at < end) {
      encode_scalars<Wide>(wide + at, span.codes + at, end - at, *scales, fp8_format(kE5m2));
    }
  }
}

template <class Wide>
void encode_span(const Span& span, const float* scales, bool checked) {
  (span.e5m2 ? encode_groups<Wide, true> : encode_groups<Wide, false>)(span, scales, checked);
}

template <class Wide, bool kE5m2>
FP8COMM_AVX2 void decode_groups(const Span span, const float* scales) {
  constexpr Format kFormat = fp8_format(kE5m2);
  auto* wide = reinterpret_cast<typename Wide::Storage*>(span.wide);
  for (std::int64_t begin = 0; begin < span.count; begin += span.group, ++scales) {
    const std::int64_t end = std::min(begin + span.group, span.count);
    // An e5m2 code is the upper half of an f16. An e4m3 code's fields, moved into an f16, are
    // worth 1/256 of it.
    const __m256 scale = _mm256_set1_ps(kE5m2 ? *scales : *scales * 256.0F);
    const bool bare = never_saturates<Wide>(*scales, kFormat);
    std::int64_t at = begin;
    for (; bare && at + 16 <= end; at += 16) {
      const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(span.codes + at));
      const __m128i special = _mm_cmpgt_epi8(_mm_and_si128(codes, _mm_set1_epi8(0x7F)),
                                             _mm_set1_epi8(kFormat.largest_code));
      if (_mm_movemask_epi8(special) != 0) break;
      __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), kE5m2 ? 8 : 7);
      if constexpr (!kE5m2) halves = _mm256_and_si256(halves, splat(0xBFFFBFFF));
      store16<Wide>(wide + at,
                    _mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), scale),
                    _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), scale));
    }
    if (at < end) decode_scalars<Wide>(span.codes + at, wide + at, end - at, *scales, kFormat);
  }
}

template <class Wide>
void decode_span(const Span& span, const float* scales) {
  (span.e5m2 ? decode_groups<Wide, true> : decode_groups<Wide, false>)(span, scales);
}

}  // namespace

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c"); }

SpanOps avx2_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, encode_span<Wide>, decode_span<Wide>};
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
