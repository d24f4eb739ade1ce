#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "fp8comm/tensor.hpp"

// The core's views of PyTorch's contiguous tensors. They own nothing.

namespace fp8comm::plugin {

/// Codes, scales and recipe.
using Scaled = std::tuple<at::Tensor, at::Tensor, Recipe>;

/// Throws InvalidArgument for a dtype that the core has no name for.
DType dtype_of(at::ScalarType dtype);

Tensor view_of(const at::Tensor& tensor);
ScaledTensor view_of(const Scaled& scaled);

}  // namespace fp8comm::plugin
