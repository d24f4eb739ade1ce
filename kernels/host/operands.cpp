#include "kernels/host/operands.hpp"

#include <algorithm>
#include <array>

#include "kernels/host/kernels.hpp"

namespace fp8comm::detail::host {
namespace {

/// Writes an operand of `rows` by `columns`, whose elements `value_at(row, column)` gives.
template <class ValueAt>
void quantize_blocks(const BlockOperand& operand, std::int64_t rows, std::int64_t columns,
                     ValueAt value_at) {
  if (operand.codes == nullptr) return;
  std::array<float, kBlock> values;
  for (std::int64_t first = 0; first < columns; first += kBlock) {
    for (std::int64_t row = 0; row < rows; ++row) {
      std::uint32_t amax = 0;
      for (int i = 0; i < kBlock; ++i) {
        values[i] = value_at(row, first + i);
        amax = std::max(amax, magnitude_of(values[i]));
      }
      const float scale = make_operand_scale(amax, operand.scales + first / kBlock * rows + row);
      std::ranges::transform(values, operand.codes + row * columns + first, [&](float value) {
        return to_code(value * scale, format_row(kOperandFormat));
      });
    }
  }
}

}  // namespace

void run(const TwoWayCast& cast) {
  const DefaultFloatEnvironment environment;
  visit_wide(cast.element, [&]<class Wide>(Wide) {
    const auto* wide = reinterpret_cast<const typename Wide::Storage*>(cast.wide);
    const auto value_at = [&](std::int64_t row, std::int64_t column) {
      return row < cast.rows ? Wide::load(wide[row * cast.columns + column]) : 0.0F;
    };
    quantize_blocks(cast.upright, cast.padded_rows(), cast.columns, value_at);
    quantize_blocks(cast.transposed, cast.columns, cast.padded_rows(),
                    [&](std::int64_t column, std::int64_t row) { return value_at(row, column); });
  });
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
