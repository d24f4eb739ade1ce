#pragma once

#include <span>

#include "kernels/piece.hpp"

namespace fp8comm::detail::host {

/// On the calling thread.
void run(Kernel kernel, std::span<const Piece> pieces, const Frame& frame);

}  // namespace fp8comm::detail::host
