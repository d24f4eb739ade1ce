#pragma once

#include "src/ops/operands.hpp"

// The part of the bridge (see runtime.hpp) for a framework that multiplies in FP8.

namespace fp8comm::bridge {

using detail::BlockOperand;
using detail::cast_two_ways;
using detail::element_of;
using detail::kBlock;
using detail::kOperandAlignment;
using detail::padded_scale_count;
using detail::TileTranspose;
using detail::transpose_tiles;
using detail::TwoWayCast;

}  // namespace fp8comm::bridge
