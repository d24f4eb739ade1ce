#pragma once

#include <string_view>

#include "fp8comm/items.hpp"
#include "fp8comm/recipe.hpp"

// The inverses of name(). They throw InvalidArgument, which lists the valid names.

namespace fp8comm::detail {

Scaling parse_scaling(std::string_view text);
DType parse_format(std::string_view text);
ReduceOp parse_reduce_op(std::string_view text);

}  // namespace fp8comm::detail
