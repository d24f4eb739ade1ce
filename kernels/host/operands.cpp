#include "kernels/host/operands.hpp"

#include <algorithm>
#include <array>

#include "kernels/host/kernels.hpp"

namespace fp8comm::detail::host {
namespace {

using Tile = std::array<std::array<float, kBlock>, kBlock>;

/// Writes the tile that starts at `top` and `left` in an operand of `rows` by `columns`.
/// `value_at(row, column)` gives the tile's elements.
template <class ValueAt>
void quantize_tile(const BlockOperand& operand, std::int64_t rows, std::int64_t columns,
                   std::int64_t top, std::int64_t left, ValueAt value_at) {
  if (operand.codes == nullptr) return;
  for (int row = 0; row < kBlock; ++row) {
    std::uint32_t amax = 0;
    for (int i = 0; i < kBlock; ++i) amax = std::max(amax, magnitude_of(value_at(row, i)));
    const float scale = make_operand_scale(amax, operand.scales + left / kBlock * rows + top + row);
    std::uint8_t* codes = operand.codes + (top + row) * columns + left;
    for (int i = 0; i < kBlock; ++i)
      codes[i] = to_code(value_at(row, i) * scale, format_row(kOperandFormat));
  }
}

void load_tile(const TwoWayCast& cast, std::int64_t top, std::int64_t left, Tile& tile) {
  visit_wide(cast.element, [&]<class Wide>(Wide) {
    const auto* wide = reinterpret_cast<const typename Wide::Storage*>(cast.wide) + left;
    for (std::int64_t row = top; row < top + kBlock; ++row) {
      for (int i = 0; i < kBlock; ++i)
        tile[row - top][i] = row < cast.rows ? Wide::load(wide[row * cast.columns + i]) : 0.0F;
    }
  });
}

std::uint64_t fingerprint_of(const Tile& tile) {
  std::uint64_t sum = 0;
  for (int row = 0; row < kBlock; ++row) {
    for (int i = 0; i < kBlock; i += 2)
      sum += fingerprint_term(bits_of(tile[row][i]), bits_of(tile[row][i + 1]), row * kBlock + i);
  }
  return sum;
}

}  // namespace

void run(const TwoWayCast& cast) {
  const DefaultFloatEnvironment environment;
  const std::int64_t rows = cast.padded_rows();
  std::uint64_t* stored = cast.fingerprints;
  Tile tile;
  for (std::int64_t top = 0; top < rows; top += kBlock) {
    for (std::int64_t left = 0; left < cast.columns; left += kBlock) {
      load_tile(cast, top, left, tile);
      if (stored != nullptr) {
        const std::uint64_t fingerprint = fingerprint_of(tile);
        const bool is_unchanged = cast.is_refresh && *stored == fingerprint;
        *stored++ = fingerprint;
        if (is_unchanged) continue;
      }
      quantize_tile(cast.upright, rows, cast.columns, top, left,
                    [&](int row, int column) { return tile[row][column]; });
      quantize_tile(cast.transposed, cast.columns, rows, left, top,
                    [&](int column, int row) { return tile[row][column]; });
    }
  }
}

void run(const TileTranspose& transpose) {
  const auto& [codes, scales, rows, columns, transposed_codes, transposed_scales] = transpose;
  for (std::int64_t first = 0; first < rows; first += kBlock) {
    for (std::int64_t column = 0; column < columns; ++column) {
      if (column % kBlock == 0) transpose.move_scale(first / kBlock, column / kBlock);
      for (std::int64_t row = first; row < first + kBlock; ++row)
        transposed_codes[column * rows + row] = codes[row * columns + column];
    }
  }
}

}  // namespace fp8comm::detail::host
