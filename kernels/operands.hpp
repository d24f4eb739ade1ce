#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/piece.hpp"

// The operands of a tile-wise FP8 matmul: what the kernels that write them are given, and the
// layout that their host and CUDA versions share. Codes are e4m3.
//
// The matmul reads both of its operands with the summed axis last. A linear layer sums over another
// axis in each of its three matmuls, so it needs each matrix in both orientations.

namespace fp8comm::detail {

constexpr Format kOperandFormat = Format::e4m3;

/// Dense codes [R, C], with a scale for each kBlock neighbours in a row. The scales are stored
/// column by column, as [C / kBlock, R].
struct BlockOperand {
  std::uint8_t* codes = nullptr;  ///< Null if the operand is not wanted.
  float* scales = nullptr;
};

/// Quantizes a dense matrix and its transpose in one pass. The outputs are those of a matrix with
/// padded_rows(), whose further rows are zero.
struct TwoWayCast {
  const std::byte* wide = nullptr;
  Element element = Element::bf16;
  std::int64_t rows = 0;
  std::int64_t columns = 0;  ///< A multiple of kBlock.
  BlockOperand upright;
  BlockOperand transposed;
  /// If it is not null, it gets a hash of each tile's wide values.
  std::uint64_t* fingerprints = nullptr;
  /// Whether all the outputs are those of an earlier cast. Then a tile is cast again only if its
  /// fingerprint has changed.
  bool is_refresh = false;

  [[nodiscard]] FP8COMM_HOST_DEVICE std::int64_t padded_rows() const {
    return round_up(rows, kBlock);
  }
};

/// A bijection in which each bit of the result depends on every bit of `value`: SplitMix64.
FP8COMM_HOST_DEVICE std::uint64_t scrambled(std::uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15U;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9U;
  value = (value ^ value >> 27) * 0x94D049BB133111EBU;
  return value ^ value >> 31;
}

/// What the pair of words at `position` adds to a fingerprint. The sum is UMAC's hash NH, which
/// misses at most one change in 2^32.
FP8COMM_HOST_DEVICE std::uint64_t fingerprint_term(std::uint32_t first, std::uint32_t second,
                                                   std::uint64_t position) {
  const std::uint64_t key = scrambled(position);
  first += static_cast<std::uint32_t>(key);
  second += static_cast<std::uint32_t>(key >> 32);
  return std::uint64_t{first} * second;
}

/// The length to which the matmul wants a row of `count` tile scales padded.
FP8COMM_HOST_DEVICE std::int64_t padded_scale_count(std::int64_t count) {
  return round_up<std::int64_t>(count, 4);
}

/// Transposes a matrix of whole tiles, which changes no code and no scale. The input is dense. Each
/// row of the output's scales has padded_scale_count(), and ends in zeros.
struct TileTranspose {
  const std::uint8_t* codes = nullptr;
  const float* scales = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::uint8_t* transposed_codes = nullptr;
  float* transposed_scales = nullptr;

  /// Moves the scale of one tile. The last tile of a column also writes the padding behind it.
  FP8COMM_HOST_DEVICE void move_scale(std::int64_t tile_row, std::int64_t tile_column) const {
    const std::int64_t count = rows / kBlock;
    const std::int64_t padded = padded_scale_count(count);
    float* line = transposed_scales + tile_column * padded;
    line[tile_row] = scales[tile_row * (columns / kBlock) + tile_column];
    if (tile_row + 1 < count) return;
    for (std::int64_t i = count; i < padded; ++i) line[i] = 0;
  }
};

/// Stores the scale of a group, and returns the multiplier that encodes it.
FP8COMM_HOST_DEVICE float make_operand_scale(std::uint32_t amax, float* scale) {
  const float encoding = encoding_scale(amax, format_row(kOperandFormat), false);
  *scale = decoding_scale(encoding);
  return encoding;
}

}  // namespace fp8comm::detail
