#pragma once

#include <algorithm>
#include <array>

#include "kernels/host/span_ops.hpp"

namespace fp8comm::detail::host {

/// A strip is short enough to stay in cache between measuring and encoding.
constexpr std::int64_t kStripColumns = 4096;
constexpr std::int64_t kBandColumns = 1024;
constexpr std::size_t kStripGroups = kStripColumns / kMxBlock;

/// The host's unit of work: neighbouring scale groups of a piece. That is some columns of one row
/// or, for tiles, of a band of rows.
struct Strip {
  const Piece& piece;
  Index corner;
  std::int64_t first_row;  ///< Counted through all matrices.
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t groups;
  std::int64_t first_group;

  /// Where one of its rows starts among the piece's codes, in bytes.
  [[nodiscard]] std::int64_t wire_offset(std::int64_t row) const {
    return (first_row + row) * piece.wire_row_bytes() +
           row_bytes(piece.wire_bits(), corner[kColumnAxis]);
  }

  [[nodiscard]] Span span(std::int64_t row) const {
    const std::int64_t offset = dot(corner, piece.strides) + row * piece.strides[kRowAxis];
    // Prefetch the same row of the next strip, which may start the next band.
    const bool wraps =
        row_count(piece.extent) > 1 && corner[kColumnAxis] + columns == piece.extent[kColumnAxis];
    const std::int64_t ahead = wraps ? rows * piece.strides[kRowAxis] - corner[kColumnAxis]
                                     : std::min(columns, kStripColumns);
    return {piece.strided + offset * element_bytes(piece.element),
            piece.codes == nullptr
                ? nullptr
                : reinterpret_cast<std::uint8_t*>(piece.codes) + wire_offset(row),
            columns,
            group_extent(piece.scaling)[kColumnAxis],
            piece.format,
            ahead,
            piece.stochastic,
            piece.rng_offset + offset,
            piece.tolerance()};
  }

  [[nodiscard]] std::uint32_t& amax(std::int64_t group) const {
    return piece.amax[dot(group_at(corner, piece.scaling), piece.amax_strides) +
                      group * piece.amax_strides[kColumnAxis]];
  }

  void measure(const SpanOps& ops, std::uint32_t* result) const {
    std::fill_n(result, groups, 0);
    for (std::int64_t row = 0; row < rows; ++row) ops.measure(span(row), result);
  }
};

/// Converts `count` elements of a wide type to f32, from the one numbered `first` on.
inline void load_wide(Element element, const std::byte* data, std::int64_t first,
                      std::int64_t count, float* to) {
  visit_wide(element, [&]<class Wide>(Wide) {
    const auto* from = reinterpret_cast<const typename Wide::Storage*>(data) + first;
    std::transform(from, from + count, to, [](auto x) { return Wide::load(x); });
  });
}

inline void store_wide(Element element, std::byte* data, std::int64_t first, std::int64_t count,
                       const float* from) {
  visit_wide(element, [&]<class Wide>(Wide) {
    auto* to = reinterpret_cast<typename Wide::Storage*>(data) + first;
    std::transform(from, from + count, to, [](float x) { return Wide::store(x); });
  });
}

/// Measures and encodes up to a strip of whole groups, and stores their scales in `piece`.
inline void encode_groups(const SpanOps& ops, const Span& span, const Piece& piece,
                          std::int64_t first_group) {
  std::array<std::uint32_t, kStripGroups> amax{};
  std::array<float, kStripGroups> scales;
  ops.measure(span, amax.data());
  ops.scale(piece, amax.data(), first_group, span.groups(), scales.data());
  ops.encode(span, scales.data(), false);
}

/// Calls `visit` with each strip of `band` rows. A row without columns is visited too, since it may
/// have a scale.
template <class Visit>
void each_strip(const Piece& piece, std::int64_t band, bool whole_rows, Visit visit) {
  const Index& extent = piece.extent;
  const Index scale_strides = dense_strides(group_counts(extent, piece.scaling));
  const std::int64_t group = group_extent(piece.scaling)[kColumnAxis];
  const std::int64_t step = whole_rows ? kUnbounded : band > 1 ? kBandColumns : kStripColumns;
  for (std::int64_t row = 0, rows = 0; row < row_count(extent); row += rows) {
    Index corner = row_start(extent, row);
    rows = std::min(band, extent[kRowAxis] - corner[kRowAxis]);
    do {
      const std::int64_t columns = std::min(step, extent[kColumnAxis] - corner[kColumnAxis]);
      visit(Strip{piece, corner, row, rows, columns,
                  std::max<std::int64_t>(1, ceil_div(columns, group)),
                  dot(group_at(corner, piece.scaling), scale_strides)});
      corner[kColumnAxis] += step;
    } while (corner[kColumnAxis] < extent[kColumnAxis]);
  }
}

}  // namespace fp8comm::detail::host
