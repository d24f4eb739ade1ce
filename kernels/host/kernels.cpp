#include "kernels/host/kernels.hpp"

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstring>

#include "kernels/host/span_ops.hpp"

namespace fp8comm::detail::host {
namespace {

/// A caller may have changed the rounding mode, or asked for subnormals to be flushed.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

/// Short enough to stay in cache between measuring and encoding.
constexpr std::int64_t kStripColumns = 4096;
constexpr std::int64_t kBandColumns = 1024;
constexpr std::size_t kStripGroups = kStripColumns / kMxBlock;

/// Neighbouring groups of a piece: some columns of one row, or of one band of tiles.
struct Strip {
  const Piece& piece;
  Index corner;
  std::int64_t first_row;  ///< Counted through all matrices.
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t groups;
  std::int64_t first_group;

  [[nodiscard]] Span span(std::int64_t row) const {
    const std::int64_t offset = dot(corner, piece.strides) + row * piece.strides[kRowAxis];
    const std::int64_t code = (first_row + row) * piece.extent[kColumnAxis] + corner[kColumnAxis];
    // The same row of the next strip, which may start the next band.
    const bool wraps =
        row_count(piece.extent) > 1 && corner[kColumnAxis] + columns == piece.extent[kColumnAxis];
    const std::int64_t ahead = wraps ? rows * piece.strides[kRowAxis] - corner[kColumnAxis]
                                     : std::min(columns, kStripColumns);
    return {piece.strided + offset * width_of(piece.element),
            piece.codes == nullptr ? nullptr : reinterpret_cast<std::uint8_t*>(piece.codes) + code,
            columns,
            group_extent(piece.scaling)[kColumnAxis],
            piece.e5m2,
            ahead};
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

/// Visits a row without columns too, since it may have a scale.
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

std::int64_t band_of(const Piece& piece) { return piece.scaling == Scaling::tile ? kBlock : 1; }

bool has_row_groups(const Piece& piece) {
  return group_extent(piece.scaling)[kColumnAxis] == kUnbounded;
}

void measure(const Piece& piece) {
  const SpanOps ops = chosen_ops(piece.element);
  const bool merge = has_large_groups(piece.scaling, piece.extent[kColumnAxis]);
  each_strip(piece, band_of(piece), has_row_groups(piece), [&](const Strip& strip) {
    std::array<std::uint32_t, kStripGroups> amax;
    strip.measure(ops, amax.data());
    for (std::int64_t group = 0; group < strip.groups; ++group) {
      strip.amax(group) = std::max(canonical(amax[group]), merge ? strip.amax(group) : 0);
    }
  });
}

void quantize(const Piece& piece) {
  const SpanOps ops = chosen_ops(piece.element);
  const bool given = piece.amax != nullptr;
  each_strip(piece, given ? 1 : band_of(piece), !given && has_row_groups(piece),
             [&](const Strip& strip) {
               std::array<std::uint32_t, kStripGroups> amax;
               std::array<float, kStripGroups> scales;
               if (!given) strip.measure(ops, amax.data());
               for (std::int64_t group = 0; given && group < strip.groups; ++group) {
                 amax[group] = strip.amax(group) & ~kSignBit;
               }
               ops.scale(piece, amax.data(), strip.first_group, strip.groups, scales.data());
               for (std::int64_t row = 0; row < strip.rows; ++row) {
                 ops.encode(strip.span(row), scales.data(), given);
               }
             });
}

void dequantize(const Piece& piece, bool foreign) {
  const SpanOps ops = chosen_ops(piece.element);
  each_strip(piece, 1, has_row_groups(piece), [&](const Strip& strip) {
    std::array<float, kStripGroups> scales;
    for (std::int64_t group = 0; group < strip.groups; ++group) {
      scales[group] = read_scale(piece, strip.first_group + group);
    }
    if (foreign) scales.fill(float_of(kNanBits));
    ops.decode(strip.span(0), scales.data());
  });
}

template <class Visit>
void each_row(const Piece& piece, Visit visit) {
  each_strip(piece, 1, true, [&](const Strip& strip) { visit(strip.span(0)); });
}

void pack(const Piece& piece, const Frame& frame) {
  if (piece.element == Element::byte) {
    each_row(piece, [](const Span& row) { std::memcpy(row.codes, row.wide, row.count); });
  } else {
    quantize(piece);
  }
  for (int i = 0; frame.pad_pieces && i < kWireAlignment; ++i) pad_piece(piece, i);
}

void unpack(const Piece& piece, const Frame& frame) {
  const bool foreign = is_foreign(piece, frame, true);
  if (piece.element != Element::byte) {
    dequantize(piece, foreign);
  } else if (foreign) {
    each_row(piece, [](const Span& row) { std::memset(row.wide, 0xFF, row.count); });
  } else {
    each_row(piece, [](const Span& row) { std::memcpy(row.wide, row.codes, row.count); });
  }
}

}  // namespace

void run(Kernel kernel, std::span<const Piece> pieces, const Frame& frame) {
  const DefaultFloatEnvironment environment;
  for (const Piece& piece : pieces) {
    if (kernel == Kernel::amax) measure(piece);
    if (kernel == Kernel::pack) pack(piece, frame);
    if (kernel == Kernel::unpack) unpack(piece, frame);
  }
  if (frame.header_slot != nullptr) *frame.header_slot = frame.header;
  std::fill_n(frame.padding, frame.padding_bytes, std::byte{0});
}

}  // namespace fp8comm::detail::host
