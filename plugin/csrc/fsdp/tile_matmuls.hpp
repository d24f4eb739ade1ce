#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

// The three tile-wise FP8 matmuls of a linear layer, which are the kernels of the operators
// fp8comm::tile_linear and fp8comm::tile_linear_backward. Each list holds codes and their scales.

namespace fp8comm::plugin {

/// The layer's output, which has `shape` and `dtype`.
at::Tensor multiply_forward(at::TensorList x, at::TensorList weight,
                            const std::optional<at::Tensor>& bias, c10::SymIntArrayRef shape,
                            at::ScalarType dtype);

/// The input's gradient unless `weight` is empty, and then the weight's unless `x` is. Here `x` is
/// the operand of the input's transpose.
std::vector<at::Tensor> multiply_backward(const at::Tensor& gradient, at::TensorList weight,
                                          at::TensorList x, at::ScalarType x_dtype,
                                          at::ScalarType weight_dtype);

}  // namespace fp8comm::plugin
