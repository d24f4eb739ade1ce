#pragma once

#include <cstddef>
#include <cstdint>

// The kernel that ends a call which has read other ranks' memory. It tells them that the reads are
// over and, if the group has failed meanwhile, fills the outputs with NaN.

namespace fp8comm::detail {

struct OutputRegion {
  std::byte* data;
  std::size_t bytes;
  std::byte nan{0xFF};  ///< Repeated, it is NaN in the region's type.
};

/// The pointers lead to host memory that the stream's device can address.
struct PeerStatus {
  std::uint32_t* failed;    ///< Not zero once the group has failed.
  std::uint32_t* finished;  ///< Receives `round`.
  std::uint32_t round;
};

}  // namespace fp8comm::detail
