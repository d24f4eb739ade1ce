#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/formats.hpp"
#include "kernels/layout.hpp"

// How codes lie in memory. Those of fewer than 8 bits are packed: within a row they follow each
// other without gaps, from the low bits of each byte up. A row starts on a byte, and the bits
// behind its last code are zero. The casts work on one code a byte, which is called spread.

namespace fp8comm::detail {

FP8COMM_HOST_DEVICE constexpr bool is_packed(Format format) { return format_row(format).bits < 8; }

inline bool is_packed(DType dtype) {
  const std::optional<Format> format = find_format(dtype);
  return format && is_packed(*format);
}

/// The bytes of a row of `columns` values of `bits` each.
FP8COMM_HOST_DEVICE constexpr std::int64_t row_bytes(int bits, std::int64_t columns) {
  return (columns * bits + 7) >> 3;
}

/// Whether such a row ends with a byte, so that rows lie as one long row would.
FP8COMM_HOST_DEVICE constexpr bool fills_its_bytes(int bits, std::int64_t columns) {
  return (columns * bits & 7) == 0;
}

/// The bytes of a dense tensor of any dtype. Use it, and not size_of(), for what may be codes.
inline std::int64_t storage_bytes(DType dtype, const Index& extent) {
  const std::optional<Format> format = find_format(dtype);
  const int bits = format ? format_row(*format).bits : 8 * static_cast<int>(size_of(dtype));
  return row_count(extent) * row_bytes(bits, extent[kColumnAxis]);
}

inline std::int64_t storage_bytes(DType dtype, const Shape& shape) {
  return storage_bytes(dtype, extent_of(shape));
}

/// One code of the row that starts at `row`.
FP8COMM_HOST_DEVICE std::uint32_t code_at(const std::byte* row, int bits, std::int64_t column) {
  const std::byte* first = row + (column * bits >> 3);
  const int skipped = static_cast<int>(column * bits & 7);
  auto both = static_cast<std::uint32_t>(first[0]);
  if (skipped + bits > 8) both |= static_cast<std::uint32_t>(first[1]) << 8;
  return both >> skipped & ((1U << bits) - 1);
}

/// A mask of the lowest `bits` of every `period` bits.
template <class Word>
FP8COMM_HOST_DEVICE constexpr Word repeated_mask(int bits, int period) {
  Word mask = 0;
  for (int at = 0; at < 8 * int{sizeof(Word)}; at += period) mask |= ((Word{1} << bits) - 1) << at;
  return mask;
}

/// Packs a word's spread codes into its low bits. Each step joins neighbouring runs of codes.
template <int kBits, class Word, int kRun = 1>
FP8COMM_HOST_DEVICE Word pack_word(Word codes) {
  if constexpr (kRun == sizeof(Word)) {
    return codes;
  } else {
    constexpr Word kLow = repeated_mask<Word>(kBits * kRun, 16 * kRun);
    const Word high = codes >> (8 - kBits) * kRun & kLow << kBits * kRun;
    return pack_word<kBits, Word, 2 * kRun>((codes & kLow) | high);
  }
}

/// The inverse. It ignores the bits above the codes.
template <int kBits, class Word, int kRun = sizeof(Word) / 2>
FP8COMM_HOST_DEVICE Word spread_word(Word codes) {
  if constexpr (kRun == 0) {
    return codes;
  } else {
    constexpr Word kLow = repeated_mask<Word>(kBits * kRun, 16 * kRun);
    const Word high = codes << (8 - kBits) * kRun & kLow << 8 * kRun;
    return spread_word<kBits, Word, kRun / 2>((codes & kLow) | high);
  }
}

}  // namespace fp8comm::detail
