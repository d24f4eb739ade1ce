#pragma once

#include <span>

#include "fp8comm/stream.hpp"
#include "kernels/sum.hpp"

namespace fp8comm::detail::cuda {

// One launch each, or none if there is nothing to write. The stream's device must be current.

void launch(Kernel kernel, std::span<const Piece> pieces, const Frame& frame, Stream stream);

/// Of scaled parts where there is a frame, and else of plain ones.
void launch(std::span<const Sum> sums, const Terms& terms, const Frame* frame, Stream stream);

}  // namespace fp8comm::detail::cuda
