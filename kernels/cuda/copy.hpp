#pragma once

#include <span>

#include "fp8comm/stream.hpp"
#include "kernels/copy.hpp"

namespace fp8comm::detail::cuda {

/// Sets each copy's first_task, and runs them all in one launch. There must be at least one, and
/// the stream's device must be current.
void launch_copies(std::span<Copy> copies, std::span<const CopyAxis> axes, Stream stream);

}  // namespace fp8comm::detail::cuda
