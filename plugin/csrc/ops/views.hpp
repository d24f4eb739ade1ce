#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

// The core's views of PyTorch's contiguous tensors. They own nothing.

namespace fp8comm::plugin {

/// Codes, scales and recipe.
using Scaled = std::tuple<at::Tensor, at::Tensor, Recipe>;

/// Throws InvalidArgument for a dtype that the core has no name for.
DType dtype_of(at::ScalarType dtype);
at::ScalarType torch_dtype_of(DType dtype);

/// Refuses a tensor whose storage has been freed, on which PyTorch's own copies crash.
void require_storage(const at::Tensor& tensor);

/// Null if it is empty. Refuses a tensor whose storage has been freed.
void* address_of(const at::Tensor& tensor);

/// Whether `scale` suits codes of `shape`. A change in place can undo the checks that
/// ScaledTensor's constructor made.
bool scale_fits(const at::Tensor& scale, const Shape& shape, const Recipe& recipe);

Tensor view_of(const at::Tensor& tensor);
ScaledTensor view_of(const Scaled& scaled);

/// The other way round: `count` elements on the stream's device.
at::Tensor borrow(const void* data, std::size_t count, at::ScalarType dtype, Stream stream);

}  // namespace fp8comm::plugin
