#pragma once

#include "kernels/operands.hpp"

// What a launcher needs to know of operands.cu. A thread block takes one tile, and every pointer is
// a multiple of 16.

namespace fp8comm::detail::cuda {

constexpr int kTileThreads = 256;

const void* two_way_cast_kernel(Element element);  ///< It takes a TwoWayCast.
const void* tile_transpose_kernel();               ///< It takes a TileTranspose.

}  // namespace fp8comm::detail::cuda
