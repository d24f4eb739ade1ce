#pragma once

#include <cstddef>
#include <cstdint>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail::cuda {

/// Repeats `pattern`, which itself repeats one element, over whole and aligned elements. The
/// stream's device must be current.
void fill(std::byte* data, std::size_t bytes, std::uint64_t pattern, Stream stream);

}  // namespace fp8comm::detail::cuda
