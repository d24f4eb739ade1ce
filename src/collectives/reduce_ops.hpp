#pragma once

#include "fp8comm/items.hpp"

namespace fp8comm::detail {

/// Every dtype moves as bytes. This throws InvalidArgument unless plain tensors of `dtype` can be
/// reduced with `op`.
void require_reducible(DType dtype, ReduceOp op);

/// Whether a transport's own reduction, which rounds at every hop and may drop a NaN from a
/// comparison, gives what the library promises.
bool may_reduce_natively(DType dtype, ReduceOp op);

}  // namespace fp8comm::detail
