#pragma once

#include <array>
#include <cstdint>

#include "kernels/numerics.hpp"

namespace fp8comm::detail::cuda {

/// A list among a kernel's arguments. One too long for them is uploaded: see Upload.
template <class T, std::size_t kInline>
struct Table {
  std::uint32_t count = 0;
  const T* uploaded = nullptr;
  std::array<T, kInline> items;

  [[nodiscard]] FP8COMM_BOTH const T* data() const {
    return uploaded != nullptr ? uploaded : items.data();
  }
};

}  // namespace fp8comm::detail::cuda
