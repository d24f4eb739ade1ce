#include "kernels/host/span_ops.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <string>

#include "fp8comm/error.hpp"
#include "kernels/host/scalar_loops.hpp"

namespace fp8comm::detail::host {
namespace {

template <class Wide>
void measure_span(const Span& span, std::uint32_t* amax) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  for (std::int64_t at = 0; at < span.count; at += span.group, ++amax) {
    *amax =
        std::max(*amax, measure_scalars<Wide>(wide + at, std::min(span.group, span.count - at)));
  }
}

template <class Wide>
void encode_span(const Span& span, const float* scales, bool /*checked*/) {
  encode_scalars<Wide>(span, scales, 0, span.count);
}

template <class Wide>
void decode_span(const Span& span, const float* scales) {
  decode_scalars<Wide>(span, scales, 0, span.count);
}

SpanOps portable_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, scale_scalars, encode_span<Wide>, decode_span<Wide>,
           sizeof(typename Wide::Storage)};
  });
  return ops;
}

bool choose_avx2() {
  const char* text = std::getenv("FP8COMM_HOST_ISA");
  const std::string choice = text == nullptr ? "auto" : text;
  if (choice != "auto" && choice != "avx2" && choice != "portable") {
    throw InvalidArgument("FP8COMM_HOST_ISA is '" + choice +
                          "'; it takes one of auto, avx2, portable");
  }
  if (choice == "avx2" && !has_avx2()) {
    throw Unsupported("FP8COMM_HOST_ISA is 'avx2', but this processor lacks AVX2 or F16C");
  }
  return choice != "portable" && has_avx2();
}

/// Packed codes pass through a buffer of this many spread ones, which stays in cache.
constexpr std::int64_t kSpreadCodes = 4096;
constexpr std::int64_t kWordCodes = sizeof(std::uint64_t);

/// Calls `visit` with each part of a span that fits that buffer, with the number of its first group
/// and the address of its packed codes.
template <class Visit>
void each_spread_part(const Span& span, std::size_t width, Visit visit) {
  std::array<std::uint8_t, kSpreadCodes> spread;
  for (std::int64_t at = 0; at < span.count; at += kSpreadCodes) {
    Span part = span;
    part.wide += at * width;
    part.codes = spread.data();
    part.count = std::min(kSpreadCodes, span.count - at);
    part.rng_offset += at;
    visit(part, at >> span.group_shift(), span.codes + row_bytes(format_row(span.format).bits, at));
  }
}

/// Copies `count` codes from `kFromBits` each to `kToBits` each. One of the two is 8.
template <int kFromBits, int kToBits>
void repack(const std::uint8_t* from, std::uint8_t* to, std::int64_t count) {
  const auto repack_word = [&](std::int64_t word, std::size_t loaded, std::size_t stored) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, from + word * kFromBits, loaded);
    bits = kFromBits == 8 ? pack_word<kToBits>(bits) : spread_word<kFromBits>(bits);
    std::memcpy(to + word * kToBits, &bits, stored);
  };
  std::int64_t word = 0;
  // Six bytes are slow to move, so a word that has another behind it moves two of that one's too.
  for (; word + 2 <= count / kWordCodes; ++word)
    repack_word(word, std::bit_ceil(unsigned{kFromBits}), std::bit_ceil(unsigned{kToBits}));
  for (; word * kWordCodes < count; ++word) {
    const std::int64_t codes = std::min(kWordCodes, count - word * kWordCodes);
    repack_word(word, row_bytes(kFromBits, codes), row_bytes(kToBits, codes));
  }
}

}  // namespace

void SpanOps::encode(const Span& span, const float* scales, bool checked) const {
  if (!is_packed(span.format)) return encode_spread(span, scales, checked);
  each_spread_part(span, width, [&](const Span& part, std::int64_t group, std::uint8_t* packed) {
    encode_spread(part, scales + group, checked);
    visit_format(span.format, [&]<Format kFormat>(FormatTag<kFormat>) {
      repack<8, format_row(kFormat).bits>(part.codes, packed, part.count);
    });
  });
}

void SpanOps::decode(const Span& span, const float* scales) const {
  if (!is_packed(span.format)) return decode_spread(span, scales);
  each_spread_part(span, width, [&](const Span& part, std::int64_t group, std::uint8_t* packed) {
    visit_format(span.format, [&]<Format kFormat>(FormatTag<kFormat>) {
      repack<format_row(kFormat).bits, 8>(packed, part.codes, part.count);
    });
    decode_spread(part, scales + group);
  });
}

SpanOps span_ops_for(Element element) {
  static const bool avx2 = choose_avx2();
  return avx2 ? avx2_ops(element) : portable_ops(element);
}

}  // namespace fp8comm::detail::host
