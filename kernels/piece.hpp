#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/header.hpp"
#include "kernels/layout.hpp"

namespace fp8comm::detail {

enum class Kernel : std::uint8_t { amax, pack, unpack };

/// What the strided side of a piece holds. Bytes are copied, and the others are cast.
enum class Element : std::uint8_t { f32, bf16, f16, byte };

/// A kernel's unit of work: a box of a tensor, and its dense FP8 image.
///
/// Along each axis a piece starts on a scale group's boundary or lies within one group, so kernels
/// count groups from its corner. Where it holds only part of a group, `amax` speaks for the whole.
struct Piece {
  std::byte* strided = nullptr;
  std::byte* codes = nullptr;   ///< Dense, of `extent`.
  std::byte* scales = nullptr;  ///< Dense, of group_counts().
  /// Magnitudes by group: the output of amax, and an optional input of pack.
  std::uint32_t* amax = nullptr;
  /// The header that unpack must check first, or that pack must write, if any.
  Header* header = nullptr;
  Index extent{};
  Index strides{};  ///< Of `strided`, in elements. The last is 1.
  Index amax_strides{};
  /// The number of its first element's draw. Those of the others follow from `strides`.
  std::uint64_t draw = 0;
  /// Unpack serves `senders` parts that are alike, from neighbouring ranks, so many bytes apart.
  std::int64_t strided_step = 0;
  std::int64_t message_step = 0;
  std::uint32_t senders = 1;
  std::uint32_t sender = 0;
  std::uint32_t salt = 0;  ///< Part of its header that the launch's frame does not hold.
  Element element = Element::byte;
  /// A wide type here takes the place of FP8, and has no scales. Pack narrows f32 to it.
  Element wire = Element::byte;
  Scaling scaling = Scaling::tensor;
  bool e5m2 = false;
  bool pow2 = false;
  bool stochastic = false;
  bool relays = false;     ///< It is made of others' messages, and passes a fault on in its header.
  bool overflows = false;  ///< Decoding gives Inf for an excess that rounding cannot explain.
  /// The values to encode were divided by 2^headroom to keep them finite. The scales undo that.
  std::uint8_t headroom = 0;

  [[nodiscard]] FP8COMM_BOTH float unit() const { return power_of_two(headroom); }

  /// For decode().
  [[nodiscard]] FP8COMM_BOTH float tolerance() const {
    return overflows ? rounding_steps(stochastic) : kAlwaysSaturate;
  }

  [[nodiscard]] FP8COMM_BOTH bool has_scales() const {
    return element != Element::byte && wire == Element::byte;
  }

  /// Moves on by so many senders.
  FP8COMM_BOTH void advance(std::uint32_t count) {
    strided += count * strided_step;
    codes += count * message_step;
    scales += count * message_step;
    if (header != nullptr) header += count * message_step / kWireAlignment;
    sender += count;
  }
};

/// The message that a launch writes or reads. The default is none.
struct Frame {
  Header header;
  // For pack.
  Header* header_slot = nullptr;
  bool pad_pieces = false;  ///< See frame_piece().
  std::byte* padding = nullptr;
  std::int64_t padding_bytes = 0;
  const std::uint64_t* replay = nullptr;  ///< On the device; added to every draw's number.
  // For unpack.
  Fault* fault = nullptr;
};

/// One thread block casts a row up to this long. Longer ones need their amax beforehand.
constexpr std::int64_t kLongestRow = 131072;

/// Whether groups are too large for one pass to both measure and encode.
FP8COMM_BOTH bool has_large_groups(Scaling scaling, std::int64_t columns,
                                   std::int64_t longest_row = kLongestRow) {
  return scaling == Scaling::tensor || (scaling == Scaling::row && columns > longest_row);
}

FP8COMM_BOTH int width_of(Element element) {
  return element == Element::f32 ? 4 : element == Element::byte ? 1 : 2;
}

/// Calls `visit` with F32, BF16 or F16.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
FP8COMM_BOTH void visit_wide(Element element, Visit visit) {
  switch (element) {
    case Element::f32:
      return visit(F32{});
    case Element::bf16:
      return visit(BF16{});
    default:
      return visit(F16{});
  }
}

/// The first element of a row, with rows counted through all matrices.
FP8COMM_BOTH Index row_start(const Index& extent, std::int64_t row) {
  if (row < extent[2]) return {0, 0, row, 0};
  const std::int64_t matrix = row / extent[2];
  const std::int64_t outer = matrix / extent[1];
  return {outer, matrix - outer * extent[1], row - matrix * extent[2], 0};
}

FP8COMM_BOTH std::int64_t row_count(const Index& extent) {
  return extent[0] * extent[1] * extent[2];
}

/// Part `i` of 16 of what a message holds around a piece: its header, and zeros behind its codes
/// and its scales.
FP8COMM_BOTH void frame_piece(const Piece& piece, const Frame& frame, int i) {
  if (i == 0 && piece.header != nullptr) {
    const bool spoilt = piece.relays && frame.fault->read() != 0;
    *piece.header = salted(frame.header, spoilt ? ~piece.salt : piece.salt);
  }
  const std::int64_t codes = volume(piece.extent) * width_of(piece.wire);
  if (codes + i < round_up(codes, kWireAlignment)) piece.codes[codes + i] = std::byte{0};
  if (!piece.has_scales()) return;
  const std::int64_t scales = scale_bytes(piece.extent, piece.scaling);
  if (scales + i < round_up(scales, kWireAlignment)) piece.scales[scales + i] = std::byte{0};
}

/// Whether `sender` framed another call than `frame`. If `report`, says so in its fault.
FP8COMM_BOTH bool is_foreign(const Header& header, std::uint32_t sender, const Frame& frame,
                             bool report) {
  const Field field = first_difference(header, frame.header);
  if (field == Field::none) return false;
  if (report && frame.fault->read() == 0) {  // The first is the cause.
    const Fault fault = Fault::make(frame.header.sequence, sender, field);
    *static_cast<volatile std::uint64_t*>(&frame.fault->word) = fault.word;
  }
  return true;
}

FP8COMM_BOTH bool is_foreign(const Piece& piece, const Frame& frame, bool report) {
  return piece.header != nullptr &&
         is_foreign(salted(*piece.header, piece.salt), piece.sender, frame, report);
}

/// Stores the scale of the group numbered `group`, and returns the multiplier that encodes it.
FP8COMM_BOTH float make_scale(const Piece& piece, std::uint32_t amax, std::int64_t group,
                              bool store) {
  const Format format = fp8_format(piece.e5m2);
  if (piece.scaling == Scaling::mx) {
    const std::uint8_t exponent = mx_exponent(amax, format);
    const int raised = exponent + piece.headroom;
    if (store)
      piece.scales[group] = static_cast<std::byte>(raised < kNanExponent ? raised : kNanExponent);
    return mx_encoding_scale(exponent);
  }
  const float scale = encoding_scale(amax, format, piece.pow2, piece.unit());
  if (store) reinterpret_cast<float*>(piece.scales)[group] = decoding_scale(scale, piece.unit());
  return scale;
}

/// The multiplier that decodes the group numbered `group`.
FP8COMM_BOTH float read_scale(const std::byte* scales, Scaling scaling, std::int64_t group) {
  return scaling == Scaling::mx ? mx_decoding_scale(static_cast<std::uint8_t>(scales[group]))
                                : reinterpret_cast<const float*>(scales)[group];
}

}  // namespace fp8comm::detail
