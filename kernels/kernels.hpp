#pragma once

#include <vector>

#include "fp8comm/stream.hpp"
#include "kernels/piece.hpp"

// Each kernel serves a list of pieces in one launch. The stream's device must be current.

namespace fp8comm::detail {

/// Measures `strided` into `amax`, which must be zero beforehand where groups are large.
void run_amax(std::vector<Piece> pieces, Stream stream);

/// Quantizes or copies `strided` into `codes` and `scales`.
void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// The inverse. A piece whose header differs from the frame's becomes NaN, and sets its fault.
void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// The box of a dense tensor of extent `whole`, to be cast with `recipe`.
Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe);

/// The same, to be copied. Indices count elements of `width` bytes.
Piece copy_piece(const void* data, std::size_t width, Index whole, Box box);

inline std::byte* mutable_bytes(const void* data) {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

}  // namespace fp8comm::detail
