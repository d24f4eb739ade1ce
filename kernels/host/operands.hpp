#pragma once

#include "kernels/operands.hpp"

namespace fp8comm::detail::host {

void run(const TwoWayCast& cast);
void run(const TileTranspose& transpose);

}  // namespace fp8comm::detail::host
