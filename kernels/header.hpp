#pragma once

#include <cstdint>

#include "kernels/host_device.hpp"

namespace fp8comm::detail {

/// Each part of a message starts on such a boundary: NCCL slows sharply on an odd stride.
constexpr std::int64_t kWireAlignment = 16;

/// Starts each rank's message, unless that holds only plain bytes. The receiver compares it with
/// its own, and so notices a sender that made another call.
struct alignas(kWireAlignment) Header {
  std::uint32_t sequence = 0;  ///< Tells this call's message from one left in the workspace.
  std::uint8_t scaling = 0;
  std::uint8_t dtype = 0;
  std::uint16_t pow2 = 0;
  std::uint64_t layout = 0;  ///< A hash of every item's shape, sizes and recipe.
};
static_assert(sizeof(Header) == kWireAlignment);

/// Mixes `tag` into a header. Doing so again takes it out.
FP8COMM_HOST_DEVICE Header with_tag(Header header, std::uint32_t tag) {
  header.layout ^= tag;
  return header;
}

enum class HeaderField : std::uint8_t { none, sequence, scaling, dtype, pow2, layout };

FP8COMM_HOST_DEVICE HeaderField first_difference(const Header& a, const Header& b) {
  if (a.sequence != b.sequence) return HeaderField::sequence;
  if (a.scaling != b.scaling) return HeaderField::scaling;
  if (a.dtype != b.dtype) return HeaderField::dtype;
  if (a.pow2 != b.pow2) return HeaderField::pow2;
  return a.layout != b.layout ? HeaderField::layout : HeaderField::none;
}

/// The record of a header that did not match. It is one word, so that a kernel can store it for the
/// host at once. Zero means that there was none.
struct HeaderFault {
  std::uint64_t word = 0;

  static FP8COMM_HOST_DEVICE HeaderFault make(std::uint32_t sequence, std::uint32_t sender,
                                              HeaderField field) {
    return {std::uint64_t{sequence} << 32 | sender << 8 | static_cast<std::uint8_t>(field)};
  }
  /// Another processor may be writing it.
  [[nodiscard]] FP8COMM_HOST_DEVICE std::uint64_t read() const {
    return *static_cast<const volatile std::uint64_t*>(&word);
  }
  [[nodiscard]] std::uint32_t sequence() const { return word >> 32; }
  [[nodiscard]] std::uint32_t sender() const { return static_cast<std::uint32_t>(word) >> 8; }
  [[nodiscard]] HeaderField field() const { return static_cast<HeaderField>(word & 0xFF); }
};

}  // namespace fp8comm::detail
