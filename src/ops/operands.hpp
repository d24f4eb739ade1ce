#pragma once

#include "fp8comm/stream.hpp"
#include "kernels/operands.hpp"

// The casts that feed a tile-wise FP8 matmul, each in one launch on `stream`. kernels/operands.hpp
// has the layouts. The caller checks sizes and devices. These throw InvalidArgument for a shape
// without whole tiles, and for values or codes that do not start at a multiple of
// kOperandAlignment.

namespace fp8comm::detail {

constexpr std::uintptr_t kOperandAlignment = 16;

void cast_two_ways(TwoWayCast cast, Stream stream);
void transpose_tiles(TileTranspose transpose, Stream stream);

}  // namespace fp8comm::detail
