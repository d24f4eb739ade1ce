#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "plugin/csrc/fsdp/matmul_operands.hpp"

namespace fp8comm::plugin {

/// F.linear in FP8, with its backward. The operator fp8comm::linear does the same without `cast`.
///
/// `trained` gets the gradient of the weight whose tiles are `codes` and `scales`, and is not read.
/// `cast` is that of `x`, both ways if there is `trained`; if it is null, this makes its own.
at::Tensor tile_linear(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales,
                       const std::optional<at::Tensor>& trained,
                       const std::optional<at::Tensor>& bias, at::ScalarType dtype,
                       const SharedCast* cast);

}  // namespace fp8comm::plugin
