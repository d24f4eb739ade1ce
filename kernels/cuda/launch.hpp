#pragma once

#include <span>

#include "fp8comm/stream.hpp"
#include "kernels/piece.hpp"

namespace fp8comm::detail::cuda {

/// One launch, or none if there is nothing to write. The stream's device must be current.
void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream);

}  // namespace fp8comm::detail::cuda
