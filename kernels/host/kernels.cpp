#include "kernels/host/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/host/strip.hpp"

namespace fp8comm::detail::host {
namespace {

std::int64_t band_of(const Piece& piece) {
  return has_tile_groups(piece.scaling) ? group_extent(piece.scaling)[kRowAxis] : 1;
}

bool groups_span_rows(const Piece& piece) {
  return group_extent(piece.scaling)[kColumnAxis] == kUnbounded;
}

void measure(const Piece& piece) {
  const SpanOps ops = span_ops_for(piece.element);
  const bool merge = has_large_groups(piece.scaling, piece.extent[kColumnAxis]);
  each_strip(piece, band_of(piece), groups_span_rows(piece), [&](const Strip& strip) {
    std::array<std::uint32_t, kStripGroups> amax;
    strip.measure(ops, amax.data());
    for (std::int64_t group = 0; group < strip.groups; ++group) {
      std::uint32_t& entry = strip.amax(group);
      if (!piece.marks_non_finite) {
        entry = std::max(canonical_nan(amax[group]), merge ? entry : 0);
      } else if (amax[group] >= kInfBits) {
        entry = kNanBits;
      }
    }
  });
}

void quantize(const Piece& piece) {
  const SpanOps ops = span_ops_for(piece.element);
  const bool given = piece.amax != nullptr;
  each_strip(piece, given ? 1 : band_of(piece), !given && groups_span_rows(piece),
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

void dequantize(const Piece& piece, bool mismatch) {
  const SpanOps ops = span_ops_for(piece.element);
  each_strip(piece, 1, groups_span_rows(piece), [&](const Strip& strip) {
    std::array<float, kStripGroups> scales;
    for (std::int64_t group = 0; group < strip.groups; ++group) {
      scales[group] = read_scale(piece.scales, piece.scaling, strip.first_group + group);
    }
    if (mismatch) scales.fill(float_of(kNanBits));
    ops.decode(strip.span(0), scales.data());
  });
}

template <class Visit>
void each_row(const Piece& piece, Visit visit) {
  each_strip(piece, 1, true, [&](const Strip& strip) { visit(strip.span(0)); });
}

void narrow(const Piece& piece) {
  std::int64_t done = 0;
  each_row(piece, [&](const Span& row) {
    store_wide(piece.wire, piece.codes, done, row.count, reinterpret_cast<const float*>(row.wide));
    done += row.count;
  });
}

void pack(const Piece& piece, const Frame& frame) {
  if (piece.element == Element::byte) {
    each_row(piece, [](const Span& row) { std::memcpy(row.codes, row.wide, row.count); });
  } else {
    piece.has_scales() ? quantize(piece) : narrow(piece);
  }
  for (int i = 0; frame.pad_pieces && i < kWireAlignment; ++i) write_framing(piece, frame, i);
}

void unpack_one(const Piece& piece, const Frame& frame) {
  const bool mismatch = header_mismatches(piece, frame, true);
  if (piece.element != Element::byte) {
    dequantize(piece, mismatch);
  } else if (mismatch) {
    each_row(piece, [](const Span& row) { std::memset(row.wide, 0xFF, row.count); });
  } else {
    each_row(piece, [](const Span& row) { std::memcpy(row.wide, row.codes, row.count); });
  }
}

void unpack(Piece piece, const Frame& frame) {
  unpack_one(piece, frame);
  for (std::uint32_t i = 1; i < piece.senders; ++i) {
    piece.advance(1);
    unpack_one(piece, frame);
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
