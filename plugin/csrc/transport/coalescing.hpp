#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "plugin/csrc/transport/joint_work.hpp"

// While a thread has an NCCL group open, NCCL launches none of its calls, on any communicator. A
// collective of the core would then decode a message that has not been sent. All here is per
// thread.

namespace fp8comm::plugin {

/// What lies between a backend's startCoalescing() and its endCoalescing().
struct Coalescing {
  std::vector<WorkPtr> on_cpu;
  /// Set by the first CUDA call. Its state is shared among threads, so CPU calls leave it alone.
  c10d::Backend* nccl = nullptr;
};

void begin_coalescing(const c10d::Backend& backend);

/// Returns the block's works and, if it was the thread's outermost, those of the calls put off.
std::vector<WorkPtr> end_coalescing(const c10d::Backend& backend);

/// Null outside a block.
Coalescing* coalescing_of(const c10d::Backend& backend);

/// On any backend.
bool is_coalescing();

/// Puts `call` off until the thread's outermost block has ended.
void after_coalescing(std::function<WorkPtr()> call);

}  // namespace fp8comm::plugin
