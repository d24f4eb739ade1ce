#pragma once

#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

namespace fp8comm {

/// Fills, on `stream`, with a value that shows up if it is read by mistake: the dtype's own quiet
/// NaN, or an integer's maximum. Throws InvalidArgument for e2m1fn_x2, which has no NaN.
void fill_empty(const Tensor& tensor, Stream stream);

}  // namespace fp8comm
