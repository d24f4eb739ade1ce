#pragma once

#include <cstddef>
#include <span>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail::cuda {

/// Queues a copy to the device without waiting for the stream. `bytes` may then be dropped.
void upload(std::byte* to, std::span<const std::byte> bytes, Stream stream);

}  // namespace fp8comm::detail::cuda
