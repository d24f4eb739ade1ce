#pragma once

#include <cstddef>

// docs/errors.md states these. A later release may raise them, but not lower them.

namespace fp8comm::detail::limits {

constexpr int kRanks = 1 << 16;
constexpr int kThreads = 1 << 10;
constexpr std::size_t kDimensions = 64;
constexpr std::size_t kItems = std::size_t{1} << 20;
constexpr std::size_t kCallBytes = std::size_t{1} << 42;

}  // namespace fp8comm::detail::limits
