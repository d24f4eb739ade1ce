#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail {

struct Region {
  std::byte* data;
  std::size_t bytes;
  std::byte nan{0xFF};  ///< Repeated, it is NaN in the region's type.
};

/// Words of host memory that the stream's device can address.
struct Seal {
  std::uint32_t* failed;
  std::uint32_t* finished;
  std::uint32_t round;
};

/// Ends a call that has read other ranks' memory: stores `round` in `finished` and, if `failed` is
/// not zero, fills the outputs with NaN.
void run_seal(const Seal& seal, std::span<const Region> outputs, Stream stream);

namespace cuda {
void launch_seal(const Seal& seal, std::span<const Region> outputs, Stream stream);
}

}  // namespace fp8comm::detail
