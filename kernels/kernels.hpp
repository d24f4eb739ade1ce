#pragma once

#include <vector>

#include "fp8comm/stream.hpp"
#include "kernels/sum.hpp"

// Each kernel serves a list of pieces in one launch. The stream's device must be current.

namespace fp8comm::detail {

/// Measures `strided` into `amax`, which must be zero beforehand where groups are large.
void run_amax(std::vector<Piece> pieces, Stream stream);

/// Quantizes or copies `strided` into `codes` and `scales`.
void run_pack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// run_pack(), after a launch that measures the large groups of pieces without an amax. That takes
/// a table of amax_bytes().
void run_quantize(std::vector<Piece> pieces, const Frame& frame, std::byte* table, Stream stream);
std::size_t amax_bytes(std::span<const Piece> pieces);

/// The inverse of run_pack(). A piece whose header differs from the frame's becomes NaN, and sets
/// its fault.
void run_unpack(std::vector<Piece> pieces, const Frame& frame, Stream stream);

/// Decodes or widens the terms, adds them in f32, and divides by the divisor and the result's unit.
/// A foreign header makes the sum NaN, and sets the fault.
void run_sum(std::vector<Sum> sums, const Terms& terms, const Frame& frame, Stream stream);

/// Reduces plain terms of `own_dtype`.
void run_combine(std::span<const Sum> sums, const Terms& terms, Stream stream);

/// The box of a dense tensor of extent `whole`, to be cast with `recipe`. Its draw is the
/// number of its first element, to which the caller adds what sets the tensor apart.
Piece cast_piece(const void* data, DType dtype, const Index& whole, const Box& box,
                 const Recipe& recipe);

/// The same, to travel in the wide type `wire`.
Piece unscaled_piece(const void* data, DType dtype, DType wire, const Index& whole, const Box& box);

/// The same, to be copied. Indices count elements of `width` bytes.
Piece copy_piece(const void* data, std::size_t width, Index whole, Box box);

inline std::byte* mutable_bytes(const void* data) {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

}  // namespace fp8comm::detail
