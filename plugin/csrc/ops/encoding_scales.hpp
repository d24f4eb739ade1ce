#pragma once

#include <ATen/core/Tensor.h>

#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {

/// Writes, on the current stream, the multipliers that encoded groups with these largest
/// magnitudes. torchao keeps those, and the inverse of a decoding scale can miss one by a bit.
inline void write_encoding_scales(const at::Tensor& scales, const at::Tensor& amaxes,
                                  const Recipe& recipe) {
  const Recipe unrounded{recipe.scaling, recipe.dtype};
  // The scale is inversely proportional to the amax, up to that of a group of zeros.
  scales.fill_(bridge::encoding_scale(1, unrounded)).div_(amaxes);
  scales.clamp_(std::nullopt, bridge::encoding_scale(0, unrounded));
  constexpr int kSignAndExponent = -(1 << 23);
  if (recipe.pow2) scales.view(at::kInt).bitwise_and_(kSignAndExponent);
}

}  // namespace fp8comm::plugin
