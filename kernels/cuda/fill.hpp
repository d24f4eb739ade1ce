#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail::cuda {

/// Repeats `pattern`, which itself repeats one element, over whole and aligned elements. The
/// stream's device must be current.
void fill(std::byte* data, std::size_t bytes, std::uint64_t pattern, Stream stream);

/// Copies host bytes to the device as the arguments of launches.
void write_by_arguments(std::byte* to, std::span<const std::byte> bytes, Stream stream);

}  // namespace fp8comm::detail::cuda
