#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/header.hpp"
#include "kernels/layout.hpp"
#include "kernels/numerics.hpp"
#include "kernels/packing.hpp"

// What the kernels that measure, pack and unpack are given, and the steps that their host and CUDA
// versions share.

namespace fp8comm::detail {

enum class Kernel : std::uint8_t { amax, pack, unpack };

/// The type of a tensor's elements, as far as a kernel cares: bytes are copied, and the three wide
/// types are cast.
enum class Element : std::uint8_t { f32, bf16, f16, byte };

/// `wide` must be f32, bf16 or f16.
FP8COMM_HOST_DEVICE Element element_of(DType wide) {
  return wide == DType::f32 ? Element::f32 : wide == DType::bf16 ? Element::bf16 : Element::f16;
}

FP8COMM_HOST_DEVICE int element_bytes(Element element) {
  return element == Element::f32 ? 4 : element == Element::byte ? 1 : 2;
}

/// Calls `visit` with F32, BF16 or F16. `element` must not be `byte`.
FP8COMM_ANY_CALLEE
template <class Visit>
FP8COMM_HOST_DEVICE void visit_wide(Element element, Visit visit) {
  switch (element) {
    case Element::f32:
      return visit(F32{});
    case Element::bf16:
      return visit(BF16{});
    case Element::f16:
    case Element::byte:
      break;
  }
  visit(F16{});
}

/// A kernel's unit of work: a box of a tensor, and the dense codes and scales that stand for it in
/// a message. Pack goes from the tensor to the message, and unpack the other way.
///
/// Along each axis a piece starts on a scale group's boundary or lies within one group, so kernels
/// count groups from its corner. Where it holds only part of a group, `amax` must give the largest
/// magnitude of the whole group.
struct Piece {
  std::byte* strided = nullptr;  ///< The box's first element in the tensor.
  std::byte* codes = nullptr;    ///< With the shape `extent`, as kernels/packing.hpp lays out.
  std::byte* scales = nullptr;   ///< Dense, with the shape group_counts().
  /// Each group's largest magnitude: the output of amax, and an optional input of pack.
  std::uint32_t* amax = nullptr;
  /// The header that unpack must check first, or that pack must write, if any.
  Header* header = nullptr;
  Index extent{};
  Index strides{};  ///< The tensor's, in elements. The last is 1.
  Index amax_strides{};
  /// The random counter of its first element. Another element adds its offset in the tensor. Only
  /// the low 32 bits count.
  std::uint64_t rng_offset = 0;
  // One piece can unpack equal parts from `senders` consecutive ranks, starting with `sender`. The
  // parts lie this many bytes apart in the tensor, and in the messages.
  std::int64_t strided_step = 0;
  std::int64_t message_step = 0;
  std::uint32_t senders = 1;
  std::uint32_t sender = 0;
  /// Is mixed into the frame's header, for what only this sender and receiver must agree on.
  std::uint32_t header_tag = 0;
  Element element = Element::byte;  ///< The tensor's type.
  /// If it is a wide type, the message holds that in place of codes, and has no scales.
  Element wire = Element::byte;
  Scaling scaling = Scaling::tensor;
  Format format = Format::e4m3;
  bool pow2 = false;
  bool stochastic = false;
  /// Amax only replaces the entries of groups that are not finite, by NaN.
  bool marks_non_finite = false;
  /// It is computed from other ranks' messages, and gets a wrong header if one of those had one.
  bool forwards_faults = false;
  bool overflows = false;  ///< Decoding gives Inf for an excess that rounding cannot explain.
  /// The values to encode were divided by 2^headroom to keep them finite.
  std::uint8_t headroom = 0;
  /// The stored scales are multiplied by 2^restored. The reader must undo the rest of the headroom.
  std::uint8_t restored = 0;

  [[nodiscard]] FP8COMM_HOST_DEVICE float headroom_factor() const { return power_of_two(headroom); }

  /// The `tolerance` to give to decode().
  [[nodiscard]] FP8COMM_HOST_DEVICE float tolerance() const {
    return overflows ? rounding_steps(stochastic) : kAlwaysSaturate;
  }

  [[nodiscard]] FP8COMM_HOST_DEVICE bool has_scales() const {
    return element != Element::byte && wire == Element::byte;
  }

  /// The bits that an element has in the message.
  [[nodiscard]] FP8COMM_HOST_DEVICE int wire_bits() const {
    return has_scales() ? format_row(format).bits : 8 * element_bytes(wire);
  }

  /// The bytes that a row has in the message.
  [[nodiscard]] FP8COMM_HOST_DEVICE std::int64_t wire_row_bytes() const {
    return row_bytes(wire_bits(), extent[kColumnAxis]);
  }

  /// Moves on by `count` senders.
  FP8COMM_HOST_DEVICE void advance(std::uint32_t count) {
    strided += count * strided_step;
    codes += count * message_step;
    scales += count * message_step;
    if (header != nullptr) header += count * message_step / kWireAlignment;
    sender += count;
  }
};

/// What all pieces of one launch share about their message: its header and its padding. The default
/// is for a local cast, which has neither.
struct Frame {
  Header header;  ///< What pack writes, and what unpack expects.
  // For pack.
  Header* header_slot = nullptr;  ///< Where the header goes, unless pieces write it.
  bool pad_pieces = false;        ///< Whether to call write_framing() for each piece.
  std::byte* padding = nullptr;   ///< Bytes to set to zero.
  std::int64_t padding_bytes = 0;
  /// Optional, and on the device. It is added to every piece's rng_offset when the kernel runs.
  const std::uint64_t* device_rng_offset = nullptr;
  // For unpack.
  HeaderFault* fault = nullptr;  ///< Receives the first mismatch.
};

inline std::byte* mutable_bytes(const void* data) {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

/// A box of a dense tensor of extent `whole`, to be cast with `recipe`. Its rng_offset is the box's
/// offset in the tensor, to which the caller adds a number that differs from tensor to tensor.
Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe);

/// The same, for a box that travels in the wide type `wire`.
Piece unscaled_piece(const void* data, DType dtype, DType wire, const Index& whole, const Box& box);

/// The same, for a box whose bytes are copied.
Piece copy_piece(const void* data, DType dtype, Index whole, Box box);

/// Merges rows that follow each other in memory, where that moves no group's boundary and no code.
void merge_rows(Piece& piece);

/// One thread block casts a row up to this long. Longer ones need their amax beforehand.
constexpr std::int64_t kLongestRow = 131072;

/// Whether groups are too large for one pass to both measure and encode.
FP8COMM_HOST_DEVICE bool has_large_groups(Scaling scaling, std::int64_t columns,
                                          std::int64_t longest_row = kLongestRow) {
  return has_one_group(scaling) || (has_row_groups(scaling) && columns > longest_row);
}

/// Writes what a message holds around a piece: its header, and zeros behind its codes and its
/// scales. Call it with each `i` below kWireAlignment, which threads can do side by side.
FP8COMM_HOST_DEVICE void write_framing(const Piece& piece, const Frame& frame, int i) {
  if (i == 0 && piece.header != nullptr) {
    const bool faulty = piece.forwards_faults && frame.fault->read() != 0;
    *piece.header = with_tag(frame.header, faulty ? ~piece.header_tag : piece.header_tag);
  }
  const std::int64_t codes = row_count(piece.extent) * piece.wire_row_bytes();
  if (codes + i < round_up(codes, kWireAlignment)) piece.codes[codes + i] = std::byte{0};
  if (!piece.has_scales()) return;
  const std::int64_t scales = scale_bytes(piece.extent, piece.scaling);
  if (scales + i < round_up(scales, kWireAlignment)) piece.scales[scales + i] = std::byte{0};
}

/// Whether the header from `sender` differs from the frame's. If `report` is set, the frame's fault
/// records that, unless it holds an earlier mismatch, which is the likelier cause.
FP8COMM_HOST_DEVICE bool header_mismatches(const Header& header, std::uint32_t sender,
                                           const Frame& frame, bool report) {
  const HeaderField field = first_difference(header, frame.header);
  if (field == HeaderField::none) return false;
  if (report && frame.fault->read() == 0) {
    const HeaderFault fault = HeaderFault::make(frame.header.sequence, sender, field);
    *static_cast<volatile std::uint64_t*>(&frame.fault->word) = fault.word;
  }
  return true;
}

FP8COMM_HOST_DEVICE bool header_mismatches(const Piece& piece, const Frame& frame, bool report) {
  return piece.header != nullptr &&
         header_mismatches(with_tag(*piece.header, piece.header_tag), piece.sender, frame, report);
}

/// Returns the multiplier that encodes the group numbered `group`. If `store` is set, it also
/// writes the group's scale.
template <bool kMayBePacked = true>
FP8COMM_HOST_DEVICE float make_scale(const Piece& piece, std::uint32_t amax, std::int64_t group,
                                     bool store) {
  const FloatFormat format = format_row<kMayBePacked>(piece.format);
  if (has_e8m0_scales(piece.scaling)) {
    const std::uint8_t exponent = mx_exponent(amax, format);
    const int raised = exponent + piece.restored;
    if (store)
      piece.scales[group] = static_cast<std::byte>(raised < kNanExponent ? raised : kNanExponent);
    return mx_encoding_scale(exponent);
  }
  const float scale = encoding_scale(amax, format, piece.pow2, piece.headroom_factor());
  if (store)
    reinterpret_cast<float*>(piece.scales)[group] =
        decoding_scale(scale, power_of_two(piece.restored));
  return scale;
}

/// The multiplier that decodes the group numbered `group`.
FP8COMM_HOST_DEVICE float read_scale(const std::byte* scales, Scaling scaling, std::int64_t group) {
  return has_e8m0_scales(scaling) ? mx_decoding_scale(static_cast<std::uint8_t>(scales[group]))
                                  : reinterpret_cast<const float*>(scales)[group];
}

}  // namespace fp8comm::detail
