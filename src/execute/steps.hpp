#pragma once

#include <span>

#include "src/execute/memory_map.hpp"

namespace fp8comm::detail {

/// Queues the steps of a plan on a stream: it gives them their pointers, and calls the kernels.
struct StepRunner {
  const MemoryMap& memory;
  const Bindings& bindings;
  Stream stream;
  std::size_t chunk = 0;
  peer::Link* peer_memory = nullptr;

  void run(std::span<const Step> steps) const;
};

}  // namespace fp8comm::detail
