#pragma once

#include <cstdint>

#include "kernels/numerics.hpp"

namespace fp8comm::detail {

/// Each part of a message starts on such a boundary: NCCL slows sharply on an odd stride.
constexpr std::int64_t kWireAlignment = 16;

/// Starts each rank's message, unless it holds only plain bytes.
struct alignas(kWireAlignment) Header {
  std::uint32_t sequence = 0;  ///< Tells this call's message from one left in the workspace.
  std::uint8_t scaling = 0;
  std::uint8_t dtype = 0;
  std::uint16_t pow2 = 0;
  std::uint64_t layout = 0;  ///< A hash of every item's shape, sizes and recipe.
};
static_assert(sizeof(Header) == kWireAlignment);

/// Its own inverse.
FP8COMM_BOTH Header salted(Header header, std::uint32_t salt) {
  header.layout ^= salt;
  return header;
}

enum class Field : std::uint8_t { none, sequence, scaling, dtype, pow2, layout };

FP8COMM_BOTH Field first_difference(const Header& a, const Header& b) {
  if (a.sequence != b.sequence) return Field::sequence;
  if (a.scaling != b.scaling) return Field::scaling;
  if (a.dtype != b.dtype) return Field::dtype;
  if (a.pow2 != b.pow2) return Field::pow2;
  return a.layout != b.layout ? Field::layout : Field::none;
}

/// A bad header, in one word that a kernel can store for the host at once. Zero is none.
struct Fault {
  std::uint64_t word = 0;

  static FP8COMM_BOTH Fault make(std::uint32_t sequence, std::uint32_t sender, Field field) {
    return {std::uint64_t{sequence} << 32 | sender << 8 | static_cast<std::uint8_t>(field)};
  }
  /// Another processor may be writing it.
  [[nodiscard]] FP8COMM_BOTH std::uint64_t read() const {
    return *static_cast<const volatile std::uint64_t*>(&word);
  }
  [[nodiscard]] std::uint32_t sequence() const { return word >> 32; }
  [[nodiscard]] std::uint32_t sender() const { return static_cast<std::uint32_t>(word) >> 8; }
  [[nodiscard]] Field field() const { return static_cast<Field>(word & 0xFF); }
};

}  // namespace fp8comm::detail
