#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail {

/// Selects the random numbers of one stochastic call, so that they differ from those of all others.
struct RngKey {
  std::uint64_t value = 0;
  /// A further part in the GPU's memory, if any, which is read when a kernel runs. So it can change
  /// from one replay of a graph to the next.
  std::shared_ptr<const std::uint64_t> on_device;
};

/// A framework sets it to take keys from its own generator. Without it, keys are counts of calls.
/// It is called once for each stochastic call, after every check that can refuse the call.
inline std::atomic<RngKey (*)(Stream)> rng_key_source = nullptr;

}  // namespace fp8comm::detail
